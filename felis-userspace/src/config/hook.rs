//! `policy.on_change`: a command that runs as an `exec` check does.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use super::{
    Name, Prefixes, Secret,
    check::{Check, CheckSpec, CommandLine, Exec, Redactions, Verify},
    reader::{Key, Reader},
};

#[derive(Clone, Debug, PartialEq)]
pub struct Hook {
    pub command: CommandLine,
    pub timeout: Duration,
}

impl Hook {
    pub(super) fn resolve(
        command: Key<Vec<Secret>>,
        timeout: &Key<Duration>,
        verify: Verify,
        reader: &mut Reader,
    ) -> Option<Self> {
        if timeout.given && !command.given {
            reader.warn(
                timeout.span,
                "`on_change_timeout` has no effect without `on_change`",
            );
        }
        let span = command.span;
        let hook = Self {
            command: CommandLine::resolve(command, reader)?,
            timeout: timeout.value.unwrap_or(Duration::from_secs(10)),
        };
        if hook.timeout < Duration::from_millis(1) {
            reader.error(timeout.span, "a timeout is at least 1ms");
        }
        if let Err(error) = verify(&hook.as_check(None, BTreeMap::new())) {
            reader.error(span, error.reason);
        }
        Some(hook)
    }

    /// The check that runs the command once.
    pub fn as_check(
        &self,
        vip: Option<(Name, Prefixes)>,
        variables: BTreeMap<String, Secret>,
    ) -> Check {
        let exec = Exec {
            command: self.command.clone(),
            variables,
            vip,
        };
        // Any argument may be a secret.
        let arguments = self
            .command
            .arguments
            .iter()
            .map(|word| word.expose().into());
        Check {
            timeout: self.timeout,
            redactions: Redactions::new(arguments.collect()),
            ..Check::new("on_change".into(), CheckSpec::Exec(Arc::new(exec)))
        }
    }
}
