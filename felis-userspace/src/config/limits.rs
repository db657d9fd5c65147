//! How much a file may ask for.

use std::time::Duration;

/// The size of all files together. The limits on values and prefixes are totals too.
pub const FILE_BYTES: usize = 64 << 20;
pub const INCLUDED_FILES: usize = 10_000;
/// The size of a CA file, or of the file behind `%{file:PATH}`.
pub const NAMED_FILE_BYTES: usize = 4 << 20;
pub const DEPTH: usize = 64;
/// Keys and values in a file, counting each use of a YAML alias in full.
pub const VALUES: usize = 4_000_000;
pub const KEYS_PER_TABLE: usize = 1024;
pub const PREFIXES: usize = 65_536;
pub const NEIGHBORS: usize = 256;
pub const CHECKS_PER_VIP: usize = 32;
pub const TOP_LEVEL_CHECKS: usize = 1024;
/// The addresses of one check with `each_address`.
pub const ADDRESSES_PER_CHECK: usize = 64;
/// The VIPs in one `vips` check.
pub const COUNTED_VIPS: usize = 1024;
pub const COUNTING_DEPTH: usize = 16;
pub const NAME_BYTES: usize = 128;
pub const MIN_INTERVAL: Duration = Duration::from_millis(10);
pub const MAX_DURATION: Duration = Duration::from_hours(24 * 30);
/// How much of a reply a check reads.
pub const REPLY_BYTES: usize = 1 << 20;
/// The size of a Service's `felis/vip`, whose writer is not the node's administrator.
pub const ANNOTATION_BYTES: usize = 16 << 10;
pub const ANNOTATION_VALUES: usize = 2000;
pub const CHECKS_PER_SERVICE: usize = 8;
pub const SECRETS_PER_SERVICE: usize = 8;
pub const SECRET_BYTES: usize = 4096;
pub const PROBED_ENDPOINTS: usize = 16;
pub const MIN_SERVICE_INTERVAL: Duration = Duration::from_millis(100);

pub(super) const TOO_LARGE: &str = "past the limit of 64 MiB for the file and all that it includes";
pub(super) const TOO_DEEP: &str = "past the limit of 64 levels of nesting";
pub(super) const TOO_MANY_VALUES: &str = "past the limit of 4,000,000 keys and values";
pub(super) const TOO_MANY_KEYS: &str = "past the limit of 1,024 keys in a table";
pub(super) const TOO_MANY_PREFIXES: &str = "past the limit of 65,536 prefixes";
pub(super) const LIST_TOO_LONG: &str =
    "past the limit of 65,536 prefixes, VIPs or other items in a list";
