//! Reading a whole configuration.

use std::path::{Path, PathBuf};

use super::{
    check::Verify,
    document::{Document, Entry, Format, Kind, Node, Span},
    file::{Config, FileTable, HARMLESS_KEYS},
    inputs::{InMemory, Inputs},
    kubernetes::{ClusterAccess, KubernetesTable},
    node::{Api, ApiTable, DEFAULT_STATE_DIR, Logging, LoggingTable, PathsTable},
    pool::Pool,
    problem::{InvalidConfig, Problem},
    reader::{Reader, Value},
    vip::VipContext,
};

pub const DEFAULT_PATH: &str = "/etc/felis/felis.toml";

pub struct Context<'a> {
    pub inputs: &'a mut dyn Inputs,
    /// The main file's format, if its name is not to decide.
    pub format: Option<Format>,
    /// The configuration that runs. Whatever the files say again is shared with it, so that the
    /// daemon holds one copy.
    pub running: Option<&'a Config>,
    pub verify: Verify<'a>,
}

#[derive(Debug)]
pub struct Loaded {
    pub config: Config,
    pub warnings: Vec<Problem>,
}

/// Reads the main file at `path`, and all that it includes.
pub fn load(path: &Path, context: Context) -> Result<Loaded, InvalidConfig> {
    let Context {
        inputs,
        format,
        running,
        verify,
    } = context;
    let mut reader = Reader::new(inputs, path);
    if let Some(running) = running {
        reader.patterns.reuse(&running.patterns);
    }

    let config = reader.parse_file(path, format, |document, reader| {
        read_main(document, running, verify, reader)
    });
    let (config, warnings) = finish(config, reader)?;
    Ok(Loaded { config, warnings })
}

pub(super) fn read_main(
    document: &Document,
    running: Option<&Config>,
    verify: Verify,
    reader: &mut Reader,
) -> Option<Config> {
    if document.root.is_empty() {
        return reader.refuse(Span::default(), "the file is empty");
    }
    FileTable::read(&document.root, reader)?.resolve(document, running, verify, reader)
}

/// Reads only the `api` section, so that a command can find the daemon through a file that is
/// otherwise broken.
pub fn load_api(
    path: &Path,
    format: Option<Format>,
    inputs: &mut dyn Inputs,
) -> Result<Api, InvalidConfig> {
    fn read_api(document: &Document, reader: &mut Reader) -> Option<Api> {
        let table = ApiTable::read(document.root.get("api").unwrap_or(&absent()), reader)?;
        // The token's placeholder may have a value only for the daemon.
        if !table.socket.is_wrong() {
            reader.forget_errors();
        }
        Some(table.resolve(reader))
    }

    let mut reader = Reader::new(inputs, path);
    let api = reader.parse_file(path, format, read_api);
    let (api, _warnings) = finish(api, reader)?;
    Ok(api)
}

/// Where the state directory of a file that is unusable may be, the likeliest first.
pub fn possible_state_dirs(
    path: &Path,
    format: Option<Format>,
    inputs: &mut dyn Inputs,
) -> Vec<PathBuf> {
    let mut reader = Reader::new(inputs, path);
    let given = reader.parse_file(path, format, |document, reader| {
        PathsTable::read(document.root.get("paths")?, reader)?
            .state_dir
            .value
    });
    // With a syntax error there is no tree, and the key is looked for in the text.
    let spelled = reader.into_files().first().and_then(|file| {
        let (_, rest) = file
            .text
            .lines()
            .filter(|line| !line.trim_start().starts_with('#'))
            .find_map(|line| line.split_once("state_dir"))?;
        let value = rest[rest.find('/')?..]
            .split(['"', '\'', ',', '}', '#'])
            .next()?;
        Some(value.trim().into())
    });
    given
        .into_iter()
        .chain(spelled)
        .chain([DEFAULT_STATE_DIR.into()])
        .collect()
}

/// What `felis operator` takes from the file.
pub struct OperatorConfig {
    pub access: ClusterAccess,
    pub pools: Vec<Pool>,
    pub shares_across_namespaces: bool,
    pub logging: Logging,
}

/// Reads only what the operator needs. The rest of the file is for the nodes, and may have
/// placeholders that only they can fill.
pub fn load_for_operator(
    path: &Path,
    format: Option<Format>,
    inputs: &mut dyn Inputs,
) -> Result<OperatorConfig, InvalidConfig> {
    fn read(root: &Node, reader: &mut Reader) -> Option<OperatorConfig> {
        // An excerpt must not show the secrets of a section that is not read.
        for entry in reader.entries(root)? {
            if entry.key.raw() != Some("kubernetes") {
                reader.hide(&entry.value);
            }
        }
        let Some(section) = root.get("kubernetes") else {
            return reader.refuse(Span::default(), "`kubernetes` is required");
        };
        let section = without_node_values(section);
        let verify: Verify = &mut |_| Ok(());
        let mut context = VipContext::new(Vec::new(), None, verify);
        let kubernetes = KubernetesTable::read(&section, reader)?.resolve(&mut context, reader)?;
        let logging = LoggingTable::read(root.get("logging").unwrap_or(&absent()), reader)?;
        Some(OperatorConfig {
            access: kubernetes.access,
            pools: kubernetes.pools,
            shares_across_namespaces: kubernetes.shares_across_namespaces,
            logging: logging.resolve(),
        })
    }

    let mut reader = Reader::new(inputs, path);
    let config = reader.parse_file(path, format, |document, reader| {
        read(&document.root, reader)
    });
    let (config, _warnings) = finish(config, reader)?;
    Ok(config)
}

/// `kubernetes`, with the keys that only a node can read left empty.
fn without_node_values<'a>(node: &Node<'a>) -> Node<'a> {
    let emptied = |entry: &Entry<'a>| {
        let mut value = without_node_values(&entry.value);
        match (entry.key.raw(), &value.kind) {
            (_, Kind::Null) => {}
            (Some("node_name"), _) => value.kind = Kind::Null,
            (Some("policy"), _) => value.kind = Kind::Table([].into()),
            (Some("neighbors"), _) => value.kind = Kind::List([].into()),
            _ => {}
        }
        Entry {
            key: entry.key.clone(),
            value,
        }
    };
    let kind = match &node.kind {
        Kind::List(items) => Kind::List(items.iter().map(without_node_values).collect()),
        Kind::Table(entries) => Kind::Table(entries.iter().map(emptied).collect()),
        other => other.clone(),
    };
    Node {
        span: node.span,
        kind,
    }
}

fn absent() -> Node<'static> {
    Node {
        span: Span::default(),
        kind: Kind::Null,
    }
}

/// Reads one file that needs nothing from outside, and does not try its probes.
pub fn parse(name: &str, content: impl Into<Vec<u8>>) -> Result<Loaded, InvalidConfig> {
    let mut inputs = InMemory::default();
    inputs.files.insert(name.into(), content.into());
    let standalone = Context {
        inputs: &mut inputs,
        format: None,
        running: None,
        verify: &mut |_| Ok(()),
    };
    load(name.as_ref(), standalone)
}

/// Returns the value and the warnings, unless there was an error in any file.
pub(super) fn finish<T>(
    value: Option<T>,
    reader: Reader,
) -> Result<(T, Vec<Problem>), InvalidConfig> {
    let omitted = reader.omitted_errors();
    let mut errors = Vec::new();
    let mut warnings = Vec::new();
    for file in reader.into_files() {
        let [its_errors, its_warnings] = file.into_problems(|| &HARMLESS_KEYS);
        errors.extend(its_errors);
        warnings.extend(its_warnings);
    }
    match value {
        Some(value) if errors.is_empty() => Ok((value, warnings)),
        _ => Err(InvalidConfig { errors, omitted }),
    }
}
