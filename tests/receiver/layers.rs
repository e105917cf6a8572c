//! A module of `src/` imports only modules of a lower layer.

use std::path::{Path, PathBuf};

use regex::Regex;

use crate::harness::project_path;

/// Lowest first, as in docs/architecture.md.
const LAYERS: [&[&str]; 13] = [
    &["encoding", "net", "stdio"],
    &["message", "settings"],
    &["admission", "auth", "gcp", "telemetry"],
    &["transform"],
    &["sink"],
    &["builtin_sinks", "delivery"],
    &["pipeline"],
    &["ingress"],
    &["config"],
    &["app"],
    &["tools"],
    &["cli"],
    &["fuzzing"],
];

fn find_layer(module: &str) -> Option<usize> {
    LAYERS.iter().position(|modules| modules.contains(&module))
}

/// Unit tests are left out: they may drive their module through higher ones.
fn list_source_files(directory: &Path) -> Vec<PathBuf> {
    let paths = std::fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    let paths = paths.filter(|path| path.file_stem().is_some_and(|stem| stem != "tests"));
    let files = paths.flat_map(|path| if path.is_dir() { list_source_files(&path) } else { vec![path] });
    files.filter(|path| path.extension().is_some_and(|extension| extension == "rs")).collect()
}

/// The top-level modules that the file at `path`, relative to `src/`, names and may not.
fn find_violations(path: &str, source: &str) -> Vec<String> {
    let segments: Vec<_> = path.trim_end_matches(".rs").trim_end_matches("/mod").split('/').collect();
    let layer = find_layer(segments[0]).unwrap_or_else(|| panic!("{path} is in no layer"));
    let source = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let code: Vec<_> = source.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
    // As many `super::` as the module is deep lead to the crate's root too. A `{` there hides the modules' names.
    let root = Regex::new(&format!(r"\b(?:crate::|(?:super::){{{}}})(\w+|\{{|\*)", segments.len())).unwrap();
    let code = code.join("\n");
    let targets = root.captures_iter(&code).map(|captures| captures[1].to_owned());
    targets
        .filter(|target| target != segments[0] && find_layer(target).is_none_or(|other| other >= layer))
        .collect()
}

#[test]
fn no_module_imports_its_own_layer_or_a_higher_one() {
    let root = project_path("src");
    let files = list_source_files(&root);
    assert!(files.len() > 100);
    let mut violations = Vec::new();
    for file in files {
        let path = file.strip_prefix(&root).unwrap().to_str().unwrap();
        if path != "lib.rs" && path != "main.rs" {
            let targets = find_violations(path, &std::fs::read_to_string(&file).unwrap());
            violations.extend(targets.iter().map(|target| format!("{path} imports {target}")));
        }
    }
    assert_eq!(violations, [""; 0]);
}

#[test]
fn an_upward_import_is_found_however_it_is_written() {
    for (path, source, expected) in [
        ("message/row.rs", "use crate::transform::table::Table;", &["transform"][..]),
        ("message/row.rs", "fn read() { crate::settings::read() }", &["settings"]),
        ("message/row.rs", "use super::super::app::App;", &["app"]),
        ("message/mod.rs", "use super::app::App;", &["app"]),
        ("message/row.rs", "use crate::{app, encoding};", &["{"]),
        ("message/row.rs", "use crate::encoding::json;\nuse super::Cause;\n/// See [`crate::app`].", &[]),
    ] {
        assert_eq!(find_violations(path, source), expected, "{source}");
    }
}
