//! Every configuration that the project shows is valid.

use std::path::{Path, PathBuf};

use crate::harness::*;

fn list_files(directory: &Path, extension: &str) -> Vec<PathBuf> {
    let paths = std::fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    let found = paths.flat_map(|path| if path.is_dir() { list_files(&path, extension) } else { vec![path] });
    found.filter(|path| path.extension().is_some_and(|actual| actual == extension)).collect()
}

fn list_pages() -> Vec<PathBuf> {
    [
        list_files(&project_path("docs"), "md"),
        list_files(&project_path("deploy"), "md"),
        vec![project_path("README.md")],
    ]
    .concat()
}

fn is_reported_valid(status: Option<i32>, stdout: &str) -> bool {
    status == Some(0) && stdout.contains("The configuration is valid.")
}

/// Adds what a fragment leaves out, so that a page can show one section by itself.
fn complete_fragment(fragment: &str) -> String {
    let table: toml::Table = fragment.parse().unwrap_or_else(|error| panic!("{error}\n{fragment}"));
    let names = |value: Option<&toml::Value>| {
        value
            .and_then(toml::Value::as_table)
            .into_iter()
            .flat_map(|table| table.keys().cloned())
            .collect::<Vec<_>>()
    };
    let defined = names(table.get("sinks"));
    let routes = table.get("routes").and_then(toml::Value::as_array).cloned().unwrap_or_default();
    let used = routes.iter().chain(table.get("route_defaults")).flat_map(|route| {
        let sinks = route.get("sinks").and_then(toml::Value::as_array).into_iter().flatten();
        sinks
            .chain(route.get("quarantine"))
            .filter_map(|sink| sink.get("name").unwrap_or(sink).as_str().map(String::from))
    });
    let missing: std::collections::BTreeSet<_> = used.filter(|name| !defined.contains(name)).collect();
    let mut text: String = missing.iter().map(|name| format!("[sinks.{name}]\ntype = 'stdout'\n")).collect();
    if routes.is_empty() {
        text += "[[routes]]\nname = 'added'\nsinks = ['added']\n[sinks.added]\ntype = 'stdout'\n";
    }
    text
}

#[tokio::test]
async fn every_configuration_file_passes_check() {
    let mut workspace = Workspace::new("").await;
    let paths =
        [list_files(&project_path("examples"), "toml"), list_files(&project_path("deploy"), "toml")].concat();
    assert!(paths.len() >= 4);
    let programs = [workspace.program.clone(), workspace.program.with_file_name("examples/custom_sink")];
    for path in paths {
        workspace.program.clone_from(&programs[usize::from(path.ends_with("custom_sink.toml"))]);
        let run = workspace.run(&format!("check --no-secrets --config '{}'", path.display())).await;
        assert!(is_reported_valid(run.status, &run.stdout), "{run:?}");
    }
}

#[tokio::test]
async fn every_configuration_in_the_docs_passes_check() {
    let mut checked_count = 0;
    for page in list_pages() {
        let text = std::fs::read_to_string(&page).unwrap();
        for block in text.split("```toml\n").skip(1).map(|rest| rest.split_once("```").unwrap().0) {
            let mut workspace = Workspace::new(block).await;
            if block.contains("cloud-run-iam") {
                workspace = workspace.with_env("K_SERVICE", "pushweir");
            }
            for schema in ["order.avsc", "order-old.avsc", "order.proto"] {
                std::fs::copy(project_path("fixtures/schemas").join(schema), workspace.path(schema)).unwrap();
            }
            workspace.write("rest.toml", complete_fragment(block));
            let run = workspace.run("check --no-secrets CONFIG -c rest.toml").await;
            let error_count = run.stderr.lines().count().saturating_sub(1);
            let lacks_only_a_feature =
                error_count > 0 && run.stderr.matches("build with `--features").count() == error_count;
            let is_valid = is_reported_valid(run.status, &run.stdout)
                || (!cfg!(feature = "full") && lacks_only_a_feature);
            assert!(is_valid, "{}:\n{block}\n{}", page.display(), run.stderr);
            checked_count += 1;
        }
    }
    assert!(checked_count >= 10);
}

#[test]
fn every_link_to_a_file_leads_to_one() {
    for page in list_pages() {
        let text = std::fs::read_to_string(&page).unwrap();
        let targets = text.split("](").skip(1).filter_map(|rest| rest.split([')', '#']).next());
        for target in targets.filter(|target| !target.is_empty() && !target.contains("://")) {
            assert!(page.with_file_name(target).exists(), "{}: {target}", page.display());
        }
    }
}

#[tokio::test]
async fn the_schema_and_the_reference_are_those_of_this_build() {
    let workspace = Workspace::new("").await;
    for (flag, path) in [("", "docs/pushweir.schema.json"), ("--markdown", "docs/reference.md")] {
        let run = workspace.run(&format!("schema config {flag}")).await;
        assert_eq!(run.status, Some(0), "{run:?}");
        let committed = std::fs::read_to_string(project_path(path)).unwrap();
        // They describe the build with every feature.
        let is_current = if cfg!(feature = "full") {
            run.stdout == committed
        } else if flag.is_empty() {
            parse_schema_without_optional_sinks(&run.stdout)
                == parse_schema_without_optional_sinks(&committed)
        } else {
            list_sections_without_optional_sinks(&run.stdout)
                == list_sections_without_optional_sinks(&committed)
        };
        assert!(is_current, "run: cargo run --features full -- schema config {flag} > {path}");
    }
}

/// The sink types that the default features leave out.
const OPTIONAL_SINKS: [&str; 2] = ["bigquery", "kafka"];

fn parse_schema_without_optional_sinks(text: &str) -> serde_json::Value {
    let mut schema: serde_json::Value = serde_json::from_str(text).unwrap();
    let sinks = schema["properties"]["sinks"]["additionalProperties"]["oneOf"].as_array_mut().unwrap();
    sinks.retain(|sink| OPTIONAL_SINKS.iter().all(|name| sink["properties"]["type"]["const"] != *name));
    schema
}

fn list_sections_without_optional_sinks(text: &str) -> Vec<&str> {
    let is_optional = |section: &str| {
        OPTIONAL_SINKS.iter().any(|name| section.starts_with(&format!("`type = \"{name}\"`")))
    };
    text.split("\n### ").map(str::trim_end).filter(|section| !is_optional(section)).collect()
}
