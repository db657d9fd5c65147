//! The owner of the blocks.

use std::{
    collections::{BTreeSet, HashMap},
    path::Path,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use anyhow::{Result, bail, ensure};
use ipnet::IpNet;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::{
    enforcer::BlockEnforcer,
    file::BlockFile,
    guard,
    messages::{self, BlockEnd},
};
use crate::{
    config::{Config, Name, covering_prefixes},
    dataplane::{BlockGroup, BlockTerms, Blocks, xdp::BlockTableWriter},
    host::SharedNetwork,
    lifecycle::{Fault, Faults, Lifecycle},
    reconcile::plan::Plan,
    status::{
        Events,
        blocks::{BlockChange, BlockOutcome, BlockRefusal, BlockRequest, UnblockRequest},
        view::EventKind,
    },
    sync::lock,
    text::some_of,
};

/// How late the blocks may follow a router's new address, or a clock that has been set.
const MAX_PAUSE: Duration = Duration::from_secs(1);

/// Keeps the filter and `blocks.json` in line with the blocks. The filter comes first: a flood may
/// well have filled the disk.
pub struct BlockKeeper {
    blocks: watch::Sender<Arc<Blocks>>,
    /// Held for each change.
    enforcer: Mutex<BlockEnforcer>,
    /// Apart from that, so that no block waits for the disk.
    file: Mutex<BlockFile>,
    lifecycle: Arc<Lifecycle>,
    events: Arc<Events>,
}

/// The blocks, as a successor is handed them.
#[derive(Serialize, Deserialize)]
pub struct SavedBlocks {
    groups: Vec<BlockGroup>,
    /// The counts that are not zero.
    dropped: Vec<(Option<Name>, IpNet, u64)>,
}

impl BlockKeeper {
    /// Reads the stored blocks, and makes their maps.
    pub fn new(
        state_dir: &Path,
        block_writer: Option<BlockTableWriter>,
        network: SharedNetwork,
        lifecycle: Arc<Lifecycle>,
        events: Arc<Events>,
    ) -> Result<Self> {
        let mut file = BlockFile::new(state_dir);
        lifecycle.faults.note(&Fault::UnreadBlocks, &file.read());
        let mut enforcer = BlockEnforcer::new(block_writer, network);
        if !file.blocks.is_empty() {
            enforcer.enforce(&file.blocks)?;
        }
        Ok(Self {
            blocks: watch::Sender::new(file.blocks.clone()),
            enforcer: Mutex::new(enforcer),
            file: Mutex::new(file),
            lifecycle,
            events,
        })
    }

    pub fn subscribe(&self) -> watch::Receiver<Arc<Blocks>> {
        self.blocks.subscribe()
    }

    pub fn current(&self) -> Arc<Blocks> {
        self.blocks.borrow().clone()
    }

    /// Carries out a command. After an error, nothing has changed.
    pub fn change(&self, change: &BlockChange, by: Option<&str>) -> Result<BlockOutcome> {
        let mut outcome = match change {
            BlockChange::Block(request) => self.block(request, by)?,
            BlockChange::Unblock(request) => self.unblock(request, by)?,
        };
        if let Err(error) = self.store() {
            let problem = format!("a reboot would undo it: {error:#}; felis keeps trying");
            outcome.problems.push(problem);
        }
        Ok(outcome)
    }

    fn take_turn(&self) -> Result<MutexGuard<'_, BlockEnforcer>> {
        let enforcer = lock(&self.enforcer);
        ensure!(
            !self.lifecycle.is_replaced(),
            "felis has just been replaced"
        );
        Ok(enforcer)
    }

    fn block(&self, request: &BlockRequest, by: Option<&str>) -> Result<BlockOutcome> {
        let mut enforcer = self.take_turn()?;
        let Some(config) = enforcer.config.clone() else {
            bail!("felis is starting");
        };
        let block_writer = enforcer
            .block_writer
            .as_ref()
            .ok_or(BlockRefusal::NoFilter)?;
        let meter = block_writer.meter().clone();
        guard::check(request, &config, &meter)?;

        let since = Timestamp::now();
        let group = BlockGroup {
            vip: request.vip.clone(),
            prefixes: request.prefixes.clone(),
            terms: BlockTerms {
                since,
                until: request.duration.0.map(|duration| since + duration),
                reason: request.reason.clone().filter(|reason| !reason.is_empty()),
                by: by.map(Into::into),
            },
        };
        let blocks = Blocks::clone(&self.current()).with(vec![group]);
        self.put_in_force(&mut enforcer, blocks.map_err(BlockRefusal::from)?)?;

        self.record(request.vip.clone(), messages::blocked(request, by));
        Ok(BlockOutcome {
            changed: request.prefixes.len(),
            notes: guard::exceptions(request, &config, &meter, &enforcer.spared),
            problems: Vec::new(),
        })
    }

    fn unblock(&self, request: &UnblockRequest, by: Option<&str>) -> Result<BlockOutcome> {
        let mut enforcer = self.take_turn()?;
        let prefixes: BTreeSet<_> = request.prefixes.iter().map(|prefix| prefix.0).collect();
        let is_meant = |vip: Option<&Name>| request.vip.is_none() || request.vip.as_ref() == vip;
        let mut blocks = Blocks::clone(&self.current());
        let lifted = blocks.extract(|vip, prefix, _| is_meant(vip) && prefixes.contains(prefix));

        let mut remaining = BTreeSet::new();
        for (_, blocks) in blocks
            .by_vip()
            .filter(|(vip, _)| vip.is_none() || is_meant(*vip))
        {
            let wider = prefixes
                .iter()
                .flat_map(|prefix| covering_prefixes(*prefix));
            remaining.extend(wider.filter(|wide| blocks.contains_key(wide)));
        }
        self.end(&mut enforcer, blocks, &lifted, BlockEnd::Lifted { by })?;

        let were_blocked = lifted.iter().map(|(_, prefix, _)| prefix).collect();
        let sentence = |what: &str, prefixes: &BTreeSet<IpNet>| {
            let names = some_of(prefixes.iter().map(IpNet::to_string));
            Vec::from_iter((!names.is_empty()).then(|| format!("{what} {names}")))
        };
        Ok(BlockOutcome {
            changed: lifted.len(),
            notes: sentence("there was no block of", &(&prefixes - &were_blocked)),
            problems: sentence("it is still dropped by the block of", &remaining),
        })
    }

    /// Puts `blocks` in force, which lack those that have `ended`.
    fn end(
        &self,
        enforcer: &mut BlockEnforcer,
        blocks: Blocks,
        ended: &Blocks,
        ending: BlockEnd,
    ) -> Result<()> {
        if ended.is_empty() {
            return Ok(());
        }
        self.put_in_force(enforcer, blocks)?;
        let message = messages::ended(ended, ending, enforcer.release(ended));
        let vip = match ended.by_vip().collect::<Vec<_>>()[..] {
            [(only, _)] => only.cloned(),
            _ => None,
        };
        self.record(vip, message);
        Ok(())
    }

    fn put_in_force(&self, enforcer: &mut BlockEnforcer, blocks: Blocks) -> Result<()> {
        enforcer.enforce(&blocks)?;
        self.blocks.send_replace(Arc::new(blocks));
        Ok(())
    }

    fn record(&self, vip: Option<Name>, message: String) {
        tracing::info!(vip = vip.as_deref(), "{message}");
        self.events.record(EventKind::Block, vip, message);
    }

    fn store(&self) -> Result<()> {
        let mut file = lock(&self.file);
        if self.lifecycle.is_replaced() {
            // The successor has the blocks, and stores them.
            return Ok(());
        }
        let stored = file.store(self.current());
        self.lifecycle.faults.note(&Fault::BlockFile, &stored);
        if !file.is_unreadable() {
            self.lifecycle.faults.note(&Fault::UnreadBlocks, &Ok(()));
        }
        stored
    }

    /// Ends the blocks whose time is up, follows the routers' addresses, and retries what has failed.
    /// Returns when to call it again, unless that can wait for a change.
    pub fn maintain(&self) -> Option<Duration> {
        let faults = &self.lifecycle.faults;
        let mut enforcer = self.take_turn().ok()?;
        let mut has_changed = false;
        if faults.has(&Fault::UnreadBlocks) && self.current().is_empty() {
            let mut file = lock(&self.file);
            faults.note(&Fault::UnreadBlocks, &file.read());
            if !file.blocks.is_empty() {
                self.blocks.send_replace(file.blocks.clone());
                has_changed = true;
            }
        }
        self.catch_up(&mut enforcer, has_changed);
        drop(enforcer);

        let blocks = self.current();
        if self.store().is_err() || faults.has(&Fault::Blocks) || faults.has(&Fault::UnreadBlocks) {
            return Some(Faults::RETRY_INTERVAL);
        }
        let left = blocks.next_end().map_or(Duration::MAX, |end| {
            let left = end.duration_since(Timestamp::now());
            left.try_into().unwrap_or_default()
        });
        (!blocks.is_empty()).then(|| left.min(MAX_PAUSE))
    }

    /// `has_changed` says that the filter has not been given the current blocks.
    fn catch_up(&self, enforcer: &mut BlockEnforcer, has_changed: bool) {
        let is_outdated =
            has_changed || self.lifecycle.faults.has(&Fault::Blocks) || enforcer.is_outdated();
        let (current, now) = (self.current(), Timestamp::now());
        let result = if current.next_end().is_some_and(|end| end <= now) {
            let mut blocks = Blocks::clone(&current);
            let ended =
                blocks.extract(|_, _, block| block.terms.until.is_some_and(|end| end <= now));
            self.end(enforcer, blocks, &ended, BlockEnd::Expired)
        } else if is_outdated && !current.is_empty() {
            enforcer.enforce(&current)
        } else {
            Ok(())
        };
        self.lifecycle.faults.note(&Fault::Blocks, &result);
    }

    /// Goes over to a configuration, whose table the filter now has.
    pub(in crate::reconcile) fn follow(&self, config: Arc<Config>, plan: &Plan) {
        let mut enforcer = lock(&self.enforcer);
        enforcer.config = Some(config);
        let mut is_renamed = false;
        if plan.renames().next().is_some() {
            let mut blocks = Blocks::clone(&self.current());
            for change in plan.renames() {
                is_renamed |= blocks.rename(&change.old.name, &change.new.name);
            }
            if is_renamed {
                self.blocks.send_replace(Arc::new(blocks));
            }
        }
        self.catch_up(&mut enforcer, is_renamed);
    }

    /// The blocks for a successor. They do not change until the guard is dropped.
    pub fn save(&self) -> Result<(SavedBlocks, impl Sized)> {
        let (enforcer, file) = (lock(&self.enforcer), lock(&self.file));
        let counts = match &enforcer.block_writer {
            Some(block_writer) => lock(&block_writer.meter().blocked).read()?,
            None => Vec::new(),
        };
        let blocks = self.current();
        let dropped = blocks.iter().filter_map(|(vip, prefix, block)| {
            let count = counts
                .get(block.number as usize)
                .filter(|count| **count > 0)?;
            Some((vip.cloned(), prefix, *count))
        });
        let saved = SavedBlocks {
            groups: blocks.groups(),
            dropped: dropped.collect(),
        };
        Ok((saved, (enforcer, file)))
    }

    /// Takes a predecessor's blocks in place of the stored ones. Call it before the commit: nothing
    /// is stored, and no packet meets this filter, until `follow`.
    pub fn restore(&self, saved: SavedBlocks) -> Result<()> {
        let blocks = Blocks::default().with(saved.groups)?;
        let mut enforcer = lock(&self.enforcer);
        if let Some(block_writer) = &enforcer.block_writer {
            let by_vip: HashMap<_, _> = blocks.by_vip().collect();
            let mut counters = lock(&block_writer.meter().blocked);
            for (vip, prefix, count) in &saved.dropped {
                if let Some(block) = by_vip
                    .get(&vip.as_ref())
                    .and_then(|blocks| blocks.get(prefix))
                {
                    counters.add(block.number, *count)?;
                }
            }
        }
        if blocks.is_empty() && !self.current().is_empty() {
            // `follow` leaves the filter alone when there is no block.
            enforcer.enforce(&blocks)?;
        }
        self.blocks.send_replace(Arc::new(blocks));
        Ok(())
    }
}
