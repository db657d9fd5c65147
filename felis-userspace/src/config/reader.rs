//! Reads trees into types, and carries on past an error so that one reading finds them all.

use std::{
    borrow::Cow,
    collections::{BTreeSet, HashMap, HashSet},
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{
    document::{
        self, Document, Entry, Format, Kind, Malformed, Node, Size, Span,
        placeholder::{self, Placeholder},
    },
    excerpt::{FileText, PendingProblem, with_paste_hint},
    inputs::Inputs,
    limits,
    pattern::PatternCompiler,
    secret_key::{SecretKey, SecretValues},
};

/// A type that a file can spell.
pub(super) trait Value: Sized {
    /// Reads a value. `None` once an error has been reported.
    fn read(node: &Node, reader: &mut Reader) -> Option<Self>;

    /// The JSON Schema of what `read` takes.
    fn schema() -> serde_json::Value;

    /// Whether the node stands for no value at all. As in pathosd, an empty string does.
    fn is_unset(text: &str) -> bool {
        text.is_empty()
    }
}

/// A span in one of the files.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Location {
    file: usize,
    pub span: Span,
}

/// What a validation takes on trust.
#[derive(Clone, Copy, Default)]
pub struct ValidationOptions {
    /// The file is an included one. Neighbors, the site, and the VIPs and checks that it does not
    /// define are taken to exist.
    pub is_fragment: bool,
    /// The files that it names are not opened.
    pub skips_files: bool,
    /// A variable that is not set here is taken to have a valid value.
    pub skips_unset_variables: bool,
}

pub(super) struct Reader<'a> {
    inputs: &'a mut dyn Inputs,
    main_path: &'a Path,
    files: Vec<FileText>,
    /// The file that spans now refer to.
    current: usize,
    size: Size,
    error_count: usize,
    warning_count: usize,
    missing_variables: BTreeSet<String>,
    expanded_bytes: usize,
    /// The files that keys and placeholders name, each read once.
    named_files: HashMap<PathBuf, Result<Arc<[u8]>, String>>,
    /// The values that placeholders have put into the free text of the check that is being read.
    secrets: Option<Vec<String>>,
    pub validation: ValidationOptions,
    /// The values that stand in for a file which was not opened. Nothing can be said against them.
    stand_ins: HashSet<Location>,
    /// Whether a stand-in has been refused, so that its table is missing from the result.
    pub has_skipped_a_value: bool,
    pub patterns: PatternCompiler<'a>,
    /// The Secrets of a Service's annotation, which can name nothing else outside itself.
    pub service_secrets: Option<&'a SecretValues>,
}

impl<'a> Reader<'a> {
    /// The most errors that are kept, and the most warnings. Nobody would read more.
    const MAX_PROBLEMS: usize = 200;

    pub fn new(inputs: &'a mut dyn Inputs, main_path: &'a Path) -> Self {
        Self {
            inputs,
            main_path,
            files: Vec::new(),
            current: 0,
            size: Size::default(),
            error_count: 0,
            warning_count: 0,
            missing_variables: BTreeSet::new(),
            expanded_bytes: 0,
            named_files: HashMap::new(),
            secrets: None,
            validation: ValidationOptions::default(),
            stand_ins: HashSet::new(),
            has_skipped_a_value: false,
            patterns: PatternCompiler::default(),
            service_secrets: None,
        }
    }

    /// Hands a file's tree to `read`, during which spans refer to that file. `None` if the file
    /// cannot be parsed, or `read` refuses it.
    pub fn parse_file<T>(
        &mut self,
        path: &Path,
        format: Option<Format>,
        read: impl FnOnce(&Document, &mut Self) -> Option<T>,
    ) -> Option<T> {
        let outer = std::mem::replace(&mut self.current, self.files.len());
        self.files.push(FileText::new(path.to_owned()));
        let value = self.parse_current(format, read);
        self.current = outer;
        value
    }

    fn parse_current<T>(
        &mut self,
        format: Option<Format>,
        read: impl FnOnce(&Document, &mut Self) -> Option<T>,
    ) -> Option<T> {
        let path = self.file().path.clone();
        let text = self.read_text(&path);
        let text = self.accept(Span::default(), text)?;
        let Some(format) = format.or_else(|| Format::of(&path)) else {
            let remedy = if self.current == 0 {
                ", unless --config-format is given"
            } else {
                ""
            };
            let message = format!("the name must end in .toml, .yaml, .yml or .json{remedy}");
            return self.refuse(Span::default(), message);
        };
        self.file().text = text.clone();

        let parsed = format.parse(&text, self.size, |document| {
            self.size = document.size;
            read(document, self)
        });
        parsed
            .map_err(|malformed| self.syntax_error(malformed))
            .ok()?
    }

    fn read_text(&mut self, path: &Path) -> Result<std::rc::Rc<str>, String> {
        match self
            .inputs
            .read(path, limits::FILE_BYTES.saturating_sub(self.size.bytes))
        {
            Ok(bytes) => Ok(document::decode(&bytes)?.into()),
            Err(error) if error.kind() == io::ErrorKind::FileTooLarge => {
                Err(limits::TOO_LARGE.into())
            }
            Err(error) => Err(format!("cannot read the file: {error}")),
        }
    }

    fn syntax_error(&mut self, malformed: Malformed) {
        // Until the syntax is right, the file's other errors may be only consequences of this one.
        self.forget_errors();
        let offset = malformed.span.range().start;
        let file = self.file();
        file.syntax_error_at = Some(offset);
        let message = with_paste_hint(malformed.message, &file.text, offset);
        // To the end of the line, since the parser may have stopped at its start.
        self.error(
            Span {
                end: u32::MAX,
                ..malformed.span
            },
            message,
        );
    }

    /// The files that an `include` glob matches, but for the main file.
    pub fn expand(&mut self, glob: &str) -> io::Result<Vec<PathBuf>> {
        let mut paths = self.inputs.expand(self.folder(), glob)?;
        paths.retain(|path| !self.inputs.is_same_file(path, self.main_path));
        Ok(paths)
    }

    /// The content of a file that the key or the placeholder at `span` names.
    pub fn named_file(&mut self, path: PathBuf, span: Span) -> Result<Arc<[u8]>, String> {
        if self.service_secrets.is_some() {
            return Err("a Service cannot name a file".into());
        } else if self.validation.skips_files {
            return Ok(self.stand_in(span).as_bytes().into());
        }
        let read = |path: &PathBuf| match self.inputs.read(path, limits::NAMED_FILE_BYTES) {
            Ok(bytes) => Ok(bytes.into()),
            Err(error) if error.kind() == io::ErrorKind::FileTooLarge => {
                Err("past the limit of 4 MiB".into())
            }
            Err(error) => Err(error.to_string()),
        };
        self.named_files
            .entry(path)
            .or_insert_with_key(read)
            .clone()
    }

    /// Text that does for most secrets, in place of a file's content.
    fn stand_in(&mut self, span: Span) -> &'static str {
        self.stand_ins.insert(self.locate(span));
        "0123456789abcdef0123456789abcdef"
    }

    fn folder(&self) -> &'a Path {
        self.main_path.parent().unwrap_or(self.main_path)
    }

    fn file(&mut self) -> &mut FileText {
        &mut self.files[self.current]
    }

    pub fn into_files(self) -> Vec<FileText> {
        self.files
    }

    pub fn locate(&self, span: Span) -> Location {
        Location {
            file: self.current,
            span,
        }
    }

    /// Goes back to an earlier file, so that spans refer to that during `work`.
    pub fn in_file_of<T>(&mut self, location: Location, work: impl FnOnce(&mut Self) -> T) -> T {
        let outer = std::mem::replace(&mut self.current, location.file);
        let value = work(self);
        self.current = outer;
        value
    }

    pub fn error_at(&mut self, location: Location, message: impl Into<String>) {
        self.in_file_of(location, |reader| reader.error(location.span, message));
    }

    /// A location as text, such as `conf.d/web.toml:3`.
    pub fn describe(&self, location: Location) -> String {
        let file = &self.files[location.file];
        format!(
            "{}:{}",
            file.path.display(),
            file.line_at(location.span.range().start)
        )
    }

    pub fn error(&mut self, span: Span, message: impl Into<String>) {
        if self.stand_ins.contains(&self.locate(span)) {
            self.has_skipped_a_value = true;
            return;
        }
        let remark = PendingProblem {
            span,
            message: message.into(),
        };
        // A default that is wrong is so for every table that inherits it.
        if self.file().errors.contains(&remark) {
            return;
        }
        self.error_count += 1;
        if self.error_count <= Self::MAX_PROBLEMS {
            self.file().errors.push(remark);
        }
    }

    pub fn omitted_errors(&self) -> usize {
        self.error_count.saturating_sub(Self::MAX_PROBLEMS)
    }

    /// Forgets the errors in the current file.
    pub fn forget_errors(&mut self) {
        self.file().errors.clear();
        self.error_count = self.files.iter().map(|file| file.errors.len()).sum();
    }

    /// Takes a value, or reports its error.
    pub fn accept<T>(&mut self, span: Span, result: Result<T, String>) -> Option<T> {
        result.map_err(|message| self.error(span, message)).ok()
    }

    /// Reports an error in place of a value.
    pub fn refuse<T>(&mut self, span: Span, message: impl Into<String>) -> Option<T> {
        self.error(span, message);
        None
    }

    pub fn warn(&mut self, span: Span, message: impl Into<String>) {
        if self.stand_ins.contains(&self.locate(span)) {
            return;
        }
        let remark = PendingProblem {
            span,
            message: message.into(),
        };
        if self.warning_count < Self::MAX_PROBLEMS && !self.file().warnings.contains(&remark) {
            self.warning_count += 1;
            self.file().warnings.push(remark);
        }
    }

    /// Keeps every value under `node` out of error messages.
    pub fn hide(&mut self, node: &Node) {
        match &node.kind {
            Kind::Null => {}
            Kind::Text(_) => self.file().hidden.push(node.span),
            Kind::List(items) => {
                for item in items.iter() {
                    self.hide(item);
                }
            }
            Kind::Table(entries) => {
                for entry in entries.iter() {
                    self.hide(&entry.value);
                }
            }
        }
    }

    pub fn mismatch<T>(&mut self, node: &Node, expected: &str) -> Option<T> {
        self.hide(node);
        self.refuse(
            node.span,
            format!("expected {expected}, found {}", node.describe()),
        )
    }

    /// A scalar's text, with its placeholders expanded.
    pub fn text<'n>(&mut self, node: &'n Node) -> Option<Cow<'n, str>> {
        self.expanded(node, |_| {})
    }

    /// Like `text`, for a value in which a placeholder may well be a secret.
    pub fn free_text<'n>(&mut self, node: &'n Node) -> Option<Cow<'n, str>> {
        let mut values = Vec::new();
        let text = self.expanded(node, |value| values.push(value.to_owned()));
        if let Some(secrets) = &mut self.secrets {
            secrets.append(&mut values);
        }
        text
    }

    /// Runs `read`, and also returns the values of the placeholders in the free text that it has
    /// read.
    pub fn noting_secrets<T>(&mut self, read: impl FnOnce(&mut Self) -> T) -> (T, Vec<String>) {
        self.secrets = Some(Vec::new());
        let value = read(self);
        (value, self.secrets.take().unwrap_or_default())
    }

    fn expanded<'n>(
        &mut self,
        node: &'n Node,
        mut on_value: impl FnMut(&str),
    ) -> Option<Cow<'n, str>> {
        let Some(raw) = node.raw() else {
            return self.mismatch(node, "a single value");
        };
        let mut is_complete = true;
        let find = match self.service_secrets {
            Some(_) => placeholder::any_at_start,
            None => placeholder::at_start,
        };
        let text = placeholder::expand(raw, find, |placeholder| {
            let value = self.value_of(placeholder, node.span);
            is_complete &= value.is_some();
            value.inspect(|value| on_value(value)).unwrap_or_default()
        });
        is_complete.then_some(text)
    }

    fn value_of(&mut self, placeholder: Placeholder, span: Span) -> Option<String> {
        // Most values are expanded twice: once to see whether they are empty.
        if self.expanded_bytes > 2 * limits::FILE_BYTES {
            return self.refuse(span, "past the limit of 64 MiB from placeholders");
        }
        let value = match placeholder {
            Placeholder::Variable(name) => self.variable(name, span)?,
            Placeholder::File(path) => self.secret_file(path, span)?,
            Placeholder::Secret(reference) => self.service_secret(reference, span)?,
        };
        self.expanded_bytes += value.len();
        Some(value)
    }

    /// An environment variable's value. A missing one is reported only where it is first used.
    fn variable(&mut self, name: &str, span: Span) -> Option<String> {
        if self.service_secrets.is_some() {
            return self.refuse(span, "a Service cannot name a variable");
        }
        let value = self.inputs.variable(name);
        if value.is_none() && self.validation.skips_unset_variables {
            self.has_skipped_a_value = true;
        } else if value.is_none() && !self.missing_variables.contains(name) {
            self.missing_variables.insert(name.to_owned());
            self.error(span, format!("the environment variable {name} is not set"));
        }
        value
    }

    fn service_secret(&mut self, reference: &str, span: Span) -> Option<String> {
        let key = self.accept(span, SecretKey::parse(reference))?;
        match self.service_secrets?.get(&key) {
            Some(Ok(value)) => Some(value.clone()),
            Some(Err(reason)) => self.refuse(span, format!("cannot read {key}: {reason}")),
            None => self.refuse(span, format!("{key} has not been read yet")),
        }
    }

    fn secret_file(&mut self, path: &str, span: Span) -> Option<String> {
        if path.trim().is_empty() {
            return self.refuse(span, "`%{file:PATH}` needs a path, and a closing brace");
        }
        // A relative path starts from the main file's folder, which a fragment does not know.
        if self.validation.is_fragment && Path::new(path.trim()).is_relative() {
            return Some(self.stand_in(span).into());
        }
        let path = self.folder().join(path.trim());
        let text = self.named_file(path.clone(), span).and_then(|bytes| {
            let text = document::decode(&bytes)?;
            let line = text.strip_suffix("\r\n").or(text.strip_suffix('\n'));
            Ok(line.unwrap_or(&text).to_owned())
        });
        let path = path.display();
        if text.as_ref().is_ok_and(String::is_empty) {
            self.warn(span, format!("{path} is empty"));
        }
        self.accept(
            span,
            text.map_err(|error| format!("cannot read {path}: {error}")),
        )
    }

    pub fn entries<'n, 's>(&mut self, node: &'n Node<'s>) -> Option<&'n [Entry<'s>]> {
        match &node.kind {
            Kind::Table(entries) => Some(entries),
            Kind::Null => Some(&[]),
            _ => self.mismatch(node, "a table"),
        }
    }

    pub fn unknown_key(&mut self, key: &Node, value: &Node, known: &[&str]) {
        self.file().note_unknown(key, value);
        // In YAML, `token:secret` without its space is all key.
        let whole = key.raw().unwrap_or_default();
        let name = whole.split([':', '=']).next().unwrap_or_default();
        let message = if name != whole {
            self.file().hidden.push(key.span);
            format!("`{}` needs a colon and a space after it", shortened(name))
        } else if let Some(nearest) = nearest(name, known.iter().copied()) {
            format!(
                "unknown key `{}`; the nearest known key is `{nearest}`",
                shortened(name)
            )
        } else if known.is_empty() {
            format!("unknown key `{}`; this table takes none", shortened(name))
        } else {
            format!(
                "unknown key `{}`; this table takes {}",
                shortened(name),
                known.join(", ")
            )
        };
        self.error(key.span, message);
    }
}

fn shortened(name: &str) -> &str {
    &name[..name.floor_char_boundary(64)]
}

/// The candidate that is most like `name`, unless none is like enough to have been meant.
fn nearest<'a>(name: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let name = shortened(name).to_lowercase();
    let likeness = |candidate: &str| {
        strsim::normalized_damerau_levenshtein(&name, candidate)
            + strsim::sorensen_dice(&name, candidate)
    };
    let is_near = |candidate: &&str| {
        likeness(candidate) >= 0.65 || candidate.contains(&name) || name.contains(candidate)
    };
    candidates
        .into_iter()
        .filter(is_near)
        .max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
}

/// A hint such as "; the nearest is `web`", or nothing.
pub(super) fn suggestion<'a>(name: &str, candidates: impl IntoIterator<Item = &'a str>) -> String {
    nearest(name, candidates)
        .map(|nearest| format!("; the nearest is `{nearest}`"))
        .unwrap_or_default()
}

/// One key of a table, as the file has it.
#[derive(Clone)]
pub(super) struct Key<T> {
    /// The value's place or, without one, the table's.
    pub span: Span,
    pub given: bool,
    /// The value. `None` if it was not given, or was wrong.
    pub value: Option<T>,
}

impl<T> Key<T> {
    pub fn absent(span: Span) -> Self {
        Self {
            span,
            given: false,
            value: None,
        }
    }

    pub fn or(self, default: T) -> T {
        self.value.unwrap_or(default)
    }

    pub fn given_at(&self) -> Option<Span> {
        self.given.then_some(self.span)
    }

    /// Takes the key, and leaves it absent.
    pub fn take(&mut self) -> Self {
        std::mem::replace(self, Self::absent(self.span))
    }

    /// Whether an error has been reported for it. Rules that involve it should then report nothing
    /// more.
    pub fn is_wrong(&self) -> bool {
        self.given && self.value.is_none()
    }
}

impl<T: Clone> Key<T> {
    pub fn inherit(&mut self, default: &Self) {
        if !self.given && default.given {
            *self = default.clone();
        }
    }

    /// Inherits a table from `default`. Where both are given, `merge` fills in its keys one by one.
    pub fn inherit_each(&mut self, default: &Self, merge: fn(&mut T, &T)) {
        self.inherit(default);
        if let (Some(table), Some(default)) = (&mut self.value, &default.value) {
            merge(table, default);
        }
    }
}

impl Key<bool> {
    pub fn is_on(&self) -> bool {
        self.value == Some(true)
    }
}

impl<T: Value> Key<T> {
    pub fn read(key: &Node, node: &Node, reader: &mut Reader) -> Self {
        let span = if node.raw().is_some() {
            node.span
        } else {
            key.span
        };
        let unset = match node.kind {
            Kind::Null => true,
            Kind::Text(_) => reader.text(node).is_some_and(|text| T::is_unset(&text)),
            _ => false,
        };
        Self {
            span,
            given: !unset,
            value: if unset { None } else { T::read(node, reader) },
        }
    }

    /// The table, or an empty one in its absence. `None` if it was wrong.
    pub fn or_empty(self, reader: &mut Reader) -> Option<T> {
        if self.given {
            self.value
        } else {
            T::read(
                &Node {
                    span: self.span,
                    kind: Kind::Null,
                },
                reader,
            )
        }
    }
}
