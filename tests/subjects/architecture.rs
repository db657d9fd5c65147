//! `docs/architecture.md` against the code.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use syn::{Item, UseTree, Visibility, visit::Visit};

use crate::repository;

const HELPERS: [&str; 4] = ["backoff", "clock", "sync", "text"];

/// Such as `["config", "check", "Check"]`.
type ItemPath = Vec<String>;

/// One source file, without its tests.
#[derive(Default)]
struct Module {
    /// Each name that a `use` brings in, with its path as written.
    aliases: BTreeMap<String, ItemPath>,
    /// What it exports with a `*`.
    globs: Vec<ItemPath>,
    /// What its own code refers to, as written. Passing a name on with `pub use` is not that.
    references: Vec<ItemPath>,
}

impl Module {
    fn add_use(&mut self, mut path: ItemPath, tree: &UseTree, is_export: bool) {
        let (name, alias) = match tree {
            UseTree::Path(part) => {
                path.push(part.ident.to_string());
                return self.add_use(path, &part.tree, is_export);
            }
            UseTree::Group(group) => {
                for tree in &group.items {
                    self.add_use(path.clone(), tree, is_export);
                }
                return;
            }
            UseTree::Glob(_) => return self.globs.push(path),
            UseTree::Name(name) => (&name.ident, &name.ident),
            UseTree::Rename(rename) => (&rename.ident, &rename.rename),
        };

        let mut alias = alias.to_string();
        if name == "self" {
            alias.clone_from(path.last().unwrap());
        } else {
            path.push(name.to_string());
        }

        if !is_export {
            self.references.push(path.clone());
        }
        self.aliases.insert(alias, path);
    }
}

impl Visit<'_> for Module {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.add_use(
            Vec::new(),
            &item.tree,
            !matches!(item.vis, Visibility::Inherited),
        );
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.segments.len() > 1 {
            self.references.push(
                path.segments
                    .iter()
                    .map(|part| part.ident.to_string())
                    .collect(),
            );
        }
        syn::visit::visit_path(self, path);
    }

    fn visit_item_mod(&mut self, _tests: &syn::ItemMod) {}

    fn visit_visibility(&mut self, _: &Visibility) {}
}

struct Crate(BTreeMap<ItemPath, Module>);

impl Crate {
    fn read() -> Self {
        let mut modules = Self(BTreeMap::new());
        modules.add_folder(&repository().join("felis-userspace/src"), &[]);
        modules
    }

    fn add_folder(&mut self, folder: &Path, parent: &[String]) {
        for file in fs::read_dir(folder)
            .unwrap()
            .map(|entry| entry.unwrap().path())
        {
            let name = file.file_stem().unwrap().display().to_string();
            let path = if name == "mod" {
                parent.to_vec()
            } else {
                [parent, &[name]].concat()
            };
            if file.is_dir() {
                self.add_folder(&file, &path);
            } else if file.extension().unwrap() == "rs" && !file.ends_with("tests.rs") {
                let mut module = Module::default();
                let items: Vec<Item> = syn::parse_file(&fs::read_to_string(file).unwrap())
                    .unwrap()
                    .items;
                for item in &items {
                    module.visit_item(item);
                }
                self.0.insert(path, module);
            }
        }
    }

    /// The file that defines what `path` means in the module `from`. `None` for another crate's
    /// item.
    fn resolve(&self, from: &[String], path: &[String]) -> Option<ItemPath> {
        let (first, rest) = path.split_first()?;
        match first.as_str() {
            "crate" => self.look_inside(&[], rest),
            "super" => self.resolve(&from[..from.len() - 1], &[&["self".into()], rest].concat()),
            "self" if rest.first().is_some_and(|next| next == "super") => self.resolve(from, rest),
            "self" => self.look_inside(from, rest),
            _ if self.0.contains_key(&[from, &path[..1]].concat()) => self.look_inside(from, path),
            _ => {
                let alias = self.0[from]
                    .aliases
                    .get(first)
                    .filter(|alias| alias[0] != *first)?;
                self.resolve(from, &[alias, rest].concat())
            }
        }
    }

    fn look_inside(&self, module: &[String], path: &[String]) -> Option<ItemPath> {
        let Some((name, rest)) = path.split_first() else {
            // A module's name alone says nothing yet of what is used.
            return None;
        };
        let child = [module, &path[..1]].concat();
        if self.0.contains_key(&child) && !rest.is_empty() {
            return self.look_inside(&child, rest);
        }

        let about = self.0.get(module)?;
        if self.0.contains_key(&child) {
            Some(child)
        } else if let Some(alias) = about.aliases.get(name) {
            self.resolve(module, &[alias, rest].concat())
                .or(Some(module.to_vec()))
        } else if let Some(glob) = about.globs.first() {
            self.resolve(module, &[glob, path].concat())
        } else {
            Some(module.to_vec())
        }
    }

    /// For each file, the other files that it uses.
    fn imports(&self) -> BTreeMap<&ItemPath, BTreeSet<ItemPath>> {
        let imports = self.0.iter().map(|(path, module)| {
            let used = module
                .references
                .iter()
                .filter_map(|reference| self.resolve(path, reference));
            (path, used.filter(|used| used != path).collect())
        });
        imports.collect()
    }
}

#[test]
fn each_module_imports_just_what_the_map_says() {
    let quoted = |cell: &str| -> BTreeSet<String> {
        cell.split('`')
            .skip(1)
            .step_by(2)
            .map(String::from)
            .collect()
    };
    let map = fs::read_to_string(repository().join("docs/architecture.md")).unwrap();
    let rows = map
        .lines()
        .skip_while(|line| !line.starts_with("| Module"))
        .skip(2);
    let mut documented = BTreeMap::new();
    for row in rows.take_while(|line| line.starts_with('|')) {
        let cells: Vec<_> = row.split('|').map(quoted).collect();
        documented.insert(cells[1].first().unwrap().clone(), cells[3].clone());
    }

    let mut found: BTreeMap<String, BTreeSet<String>> = BTreeMap::new();
    for (file, imports) in Crate::read().imports() {
        if let [module, _, ..] = &file[..] {
            let others = imports.into_iter().map(|mut import| import.remove(0));
            let others =
                others.filter(|other| other != module && !HELPERS.contains(&other.as_str()));
            found.entry(module.clone()).or_default().extend(others);
        }
    }
    assert_eq!(found, documented);
}

#[test]
fn no_files_import_each_other() {
    let modules = Crate::read();
    let mut left = modules.imports();
    assert!(left.values().map(BTreeSet::len).sum::<usize>() > 500);

    // Peel off the files that use nothing that is left, or that nothing uses. Only circles remain.
    loop {
        let files: BTreeSet<_> = left.keys().map(|file| (*file).clone()).collect();
        let used: BTreeSet<_> = left.values().flatten().cloned().collect();
        left.retain(|file, imports| used.contains(*file) && !imports.is_disjoint(&files));
        if left.len() == files.len() {
            break;
        }
    }
    let circles: Vec<_> = left.keys().map(|file| file.join("/")).collect();
    assert!(circles.is_empty(), "{circles:?}");
}
