//! The program's debug lines.

use aya::maps::{MapData, RingBuf};

use crate::clock::Heartbeat;

pub struct DebugLog(pub(super) RingBuf<MapData>);

impl DebugLog {
    /// Passes the lines to the log, for ever.
    pub async fn follow(mut self) {
        let mut ticker = Heartbeat::ticker();
        loop {
            ticker.tick().await;
            while let Some(line) = self.0.next() {
                // The words of a `LoggedDrop`.
                if let [slot, number] = line.as_chunks().0 {
                    let [slot, number] = [*slot, *number].map(u64::from_ne_bytes);
                    tracing::debug!("dropped packet {number} of slot {slot} on one CPU");
                }
            }
        }
    }
}
