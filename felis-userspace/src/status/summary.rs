//! The daemon in one line, for `systemctl status`.

use super::store::StatusStore;
use crate::{engine::VipState, sync::lock, text};

impl StatusStore {
    pub fn summary(&self) -> String {
        let mut in_state = [0; VipState::ALL.len()];
        let mut pending = 0;
        self.inputs.vips.read(|vips| {
            for vip in vips.values() {
                in_state[vip.state as usize] += 1;
                pending += usize::from(vip.shadow.is_some());
            }
        });
        let counts = [
            VipState::Announced,
            VipState::Pessimized,
            VipState::Withdrawn,
        ]
        .map(|state| format!("{} {}", in_state[state as usize], state.as_str()));
        let established = self
            .neighbors()
            .filter(|feed| feed.is_established())
            .count();

        let mut parts = vec![
            format!("VIPs: {}", counts.join(", ")),
            format!(
                "neighbors: {established} of {} established",
                self.neighbors().len()
            ),
        ];
        if self.inputs.drains.borrow().node.is_some() {
            parts.push("node drained".into());
        }
        if pending > 0 {
            parts.push(format!("{} pending", text::count(pending, "VIP")));
        }
        if lock(&self.config).last_good.is_some() {
            parts.push("THE FILE IS UNUSABLE, and the last good one runs".into());
        } else if lock(&self.config).file_changed {
            parts.push("the file is edited and not loaded".into());
        }
        if let count @ 1.. = self.warnings().len() {
            parts.push(format!(
                "{}, see `felis status`",
                text::count(count, "warning")
            ));
        }
        parts.join("; ")
    }
}
