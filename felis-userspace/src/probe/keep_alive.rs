//! How long `keep_alive` keeps a connection.

use std::time::{Duration, Instant};

use super::prober::Attempt;

/// When a kept connection is to be replaced. A new one looks up the host's name, logs in, and sees
/// the certificate again.
pub struct KeepAliveExpiry {
    until: Instant,
    certificate_expiry: Option<u64>,
}

impl KeepAliveExpiry {
    const MAX_LIFETIME: Duration = Duration::from_mins(1);

    /// Starts the time of the connection that this attempt has just made.
    pub fn new(attempt: &Attempt) -> Self {
        // Uneven, so that connections that were made together are not all made again together.
        let length = Self::MAX_LIFETIME.mul_f64(0.5 + fastrand::f64() / 2.0);
        Self {
            until: Instant::now() + length,
            certificate_expiry: attempt.measurements.certificate_expiry,
        }
    }

    pub fn has_run_out(&self) -> bool {
        Instant::now() >= self.until
    }

    /// Tells a later attempt what was learnt in connecting.
    pub fn remind(&self, attempt: &mut Attempt) {
        attempt.measurements.certificate_expiry = self.certificate_expiry;
    }
}
