//! Checks the dependency rules that docs/architecture.md describes.

use std::collections::BTreeSet;
use std::fs;

use toml::Table;

use super::{files_of_type, root, words};

/// The top-level modules that the `crate::` paths in some source code lead to.
fn modules_named(code: &str) -> Vec<&str> {
    let in_path = |path| match str::strip_prefix(path, '{') {
        // Any name in `use crate::{a, b::{c, d}};` could be one.
        Some(group) => words(group.split(';').next().unwrap()).collect::<Vec<_>>(),
        None => words(path).take(1).collect(),
    };
    code.split("crate::").skip(1).flat_map(in_path).collect()
}

#[test]
fn layers_depend_only_on_those_below() {
    let source = root().join("coordinator/src");
    let lib = fs::read_to_string(source.join("lib.rs")).unwrap();
    let declarations = lib.lines().filter(|line| !line.starts_with("//"));
    let layers: Vec<_> = declarations.filter_map(|line| line.split_once("mod ")?.1.strip_suffix(';')).collect();

    let mut violations = Vec::new();
    for path in files_of_type(&source, "rs") {
        let top = path.strip_prefix(&source).unwrap().iter().next().unwrap().to_str().unwrap();
        if top == "lib.rs" || top == "main.rs" {
            continue;
        }
        let layer = layers.iter().position(|layer| *layer == top.trim_end_matches(".rs"));
        let above = &layers[..layer.unwrap_or_else(|| panic!("{} is in no layer of lib.rs", path.display()))];
        let code = fs::read_to_string(&path).unwrap();
        let used = modules_named(&code).into_iter().filter(|module| above.contains(module));
        violations.extend(used.map(|module| format!("{} uses crate::{module}", path.display())));
    }
    assert!(violations.is_empty(), "these files use a layer above their own:\n{}", violations.join("\n"));
}

/// The server's packages among all that `package` depends on in Cargo.lock, directly or not.
fn server_dependencies(package: &str) -> BTreeSet<String> {
    let lock: Table = fs::read_to_string(root().join("Cargo.lock")).unwrap().parse().unwrap();
    let (mut reached, mut pending) = (BTreeSet::new(), vec![package]);
    while let Some(name) = pending.pop() {
        let versions = lock["package"].as_array().unwrap().iter().filter(|entry| entry["name"].as_str() == Some(name));
        let dependencies = versions.filter_map(|entry| entry.get("dependencies")?.as_array()).flatten();
        // A dependency is written as its name, or as its name and its version.
        let names = dependencies.filter_map(|dependency| dependency.as_str()?.split(' ').next());
        pending.extend(names.filter(|name| reached.insert(*name)));
    }
    reached.retain(|name| *name == "cairn" || ["sqlx", "bollard", "aws-"].iter().any(|start| name.starts_with(start)));
    reached.into_iter().map(str::to_owned).collect()
}

#[test]
fn clients_depend_on_nothing_of_the_server() {
    // This package uses all of them, which shows that the search works.
    let ours = server_dependencies(env!("CARGO_PKG_NAME"));
    assert!(["cairn", "sqlx-core", "bollard", "aws-config"].iter().all(|name| ours.contains(*name)), "{ours:?}");

    let mut manifests = files_of_type(&root().join("clients"), "toml");
    manifests.retain(|path| path.ends_with("Cargo.toml"));
    assert!(!manifests.is_empty());
    for path in manifests {
        let manifest: Table = fs::read_to_string(path).unwrap().parse().unwrap();
        let name = manifest["package"]["name"].as_str().unwrap();
        assert_eq!(server_dependencies(name), BTreeSet::new(), "{name} depends on the server's packages");
    }
}
