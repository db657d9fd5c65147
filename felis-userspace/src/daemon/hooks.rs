//! Runs the `on_change` commands that the engine hands out, and tells it how each has ended.

use std::sync::Arc;

use tokio::sync::watch;

use crate::{
    engine::{Command, Job, Outcome},
    host::threads,
    probe::{Environment, ProbeBuilder},
    reconcile::{EngineRequest, Node},
};

pub struct Hooks {
    node: Arc<Node>,
    environment: Arc<Environment>,
    running: watch::Sender<usize>,
    /// Whether commands may run. They wait for a predecessor to exit, whose commands come first.
    may_run: watch::Sender<bool>,
}

impl Hooks {
    pub fn new(node: Arc<Node>, environment: Arc<Environment>) -> Self {
        Self {
            node,
            environment,
            running: watch::Sender::new(0),
            may_run: watch::Sender::new(false),
        }
    }

    pub fn allow(&self) {
        self.may_run.send_replace(true);
    }

    /// Starts a job's command, and returns at once.
    pub fn start(self: &Arc<Self>, job: Arc<Job>) {
        self.running.send_modify(|running| *running += 1);
        let hooks = self.clone();
        self.node.lanes.for_commands().spawn(async move {
            hooks.node.lifecycle.unless_replaced(hooks.run(&job)).await;
            hooks.running.send_modify(|running| *running -= 1);
        });
    }

    async fn run(&self, job: &Job) {
        self.may_run.subscribe().wait_for(|may| *may).await.ok();
        let check = Arc::new(job.as_check());
        // Looking for the program may wait for a file system.
        let built = threads::blocking(move || {
            let mut builder = ProbeBuilder::default();
            builder.verify(&check).and_then(|()| builder.build(&check))
        });
        let error = match built.await {
            Ok(Ok(Some(mut probe))) => {
                let report = probe.run(&self.environment, None).await;
                (report.outcome != Outcome::Pass).then(|| report.detail.into())
            }
            Ok(Err(error)) => Some(error.reason.into()),
            Ok(Ok(None)) | Err(_) => Some("it could not be started".into()),
        };
        // Once that is answered, the next job counts as running.
        let ended = Command::HookEnded { job: job.id, error };
        self.node
            .engine
            .call(EngineRequest::Command(ended))
            .await
            .ok();
    }

    pub async fn until_idle(&self) {
        self.running
            .subscribe()
            .wait_for(|running| *running == 0)
            .await
            .ok();
    }
}
