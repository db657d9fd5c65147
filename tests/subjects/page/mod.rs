//! The status page in headless Chromium. With `FELIS_SCREENSHOTS=DIRECTORY`, the pictures are kept.

mod browser;
mod on_call;
mod views;
