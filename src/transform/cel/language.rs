//! The dialect: its functions, its limits, and what can be found wrong before any message comes.

use std::borrow::Cow;
use std::sync::{Arc, LazyLock};
use std::{io, panic, thread};

use cel::common::ast::{
    CallExpr, ComprehensionExpr, EntryExpr, Expr, LiteralValue, MapExpr, SelectExpr, StructExpr, operators,
};
use cel::{Env, IdedExpr, Program, extensions};
use regex::Regex;

use super::pattern::{self, PatternError};
use super::value::{DURATION_TYPE, TIMESTAMP_TYPE};
use crate::encoding::text::choices;
use crate::message::FIELDS;

const MAX_SOURCE_SIZE: usize = 16 << 10;
/// The parser and the interpreter both recurse.
const MAX_BRACKET_DEPTH: usize = 16;
const MAX_TREE_DEPTH: usize = 64;
/// Enough for the parser to reach its own recursion limit, which invalid syntax can do within [`MAX_BRACKET_DEPTH`].
const PARSER_STACK_SIZE: usize = 128 << 20;
/// Names that are not variables, and may stand where one does.
const NAMESPACES: [&str; 4] = ["base64", "math", "optional", "strings"];
const TYPES: [&str; 11] =
    ["bool", "bytes", "double", "google", "int", "list", "map", "null_type", "string", "type", "uint"];

pub(super) static ENV: LazyLock<Env> = LazyLock::new(|| {
    let mut env = Env::stdlib().with_optional_support(true);
    let declared = env
        .add_extension(extensions::strings)
        .and_then(|()| env.add_extension(extensions::math))
        .and_then(|()| env.add_extension(extensions::encoders));
    declared.expect("each function is declared once");
    env
});

/// A bracket, or a token in which brackets do not count: a comment, a quoted field name or a string literal.
static BRACKET_OR_QUOTED: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r#"(?sx) [()\[\]{}] | // [^\n]* | ` [^`]* `
        | [rR] (?: """ .*? """ | ''' .*? ''' | " [^"\n]* " | ' [^'\n]* ' )
        | """ (?: \\. | [^\\] )*? """ | ''' (?: \\. | [^\\] )*? '''
        | " (?: \\. | [^\\"\n] )* " | ' (?: \\. | [^\\'\n] )* '"#;
    Regex::new(pattern).expect("the pattern is valid")
});

#[derive(Debug, thiserror::Error)]
pub(super) enum CompileError {
    #[error("an expression is at most {MAX_SOURCE_SIZE} bytes")]
    TooLong,
    #[error("brackets may nest {MAX_BRACKET_DEPTH} deep at most")]
    BracketDepth,
    #[error("operations may nest {MAX_TREE_DEPTH} deep at most")]
    TreeDepth,
    #[error("not valid CEL{0}")]
    Syntax(String),
    #[error("there is no variable {0:?}; {choices}", choices = choices(.0, FIELDS.into_iter()))]
    UnknownVariable(String),
    #[error("there is no function {0:?}")]
    UnknownFunction(String),
    #[error(transparent)]
    Pattern(Arc<PatternError>),
    #[error("cannot start a thread to parse the expression: {0}")]
    Thread(#[source] io::Error),
}

pub(super) fn compile(text: &str) -> Result<Program, CompileError> {
    if text.len() > MAX_SOURCE_SIZE {
        return Err(CompileError::TooLong);
    }
    let step = |depth: usize, token: regex::Match<'_>| match token.as_str() {
        "(" | "[" | "{" => Some(depth + 1).filter(|&depth| depth <= MAX_BRACKET_DEPTH),
        ")" | "]" | "}" => Some(depth.saturating_sub(1)),
        _ => Some(depth),
    };
    BRACKET_OR_QUOTED.find_iter(text).try_fold(0, step).ok_or(CompileError::BracketDepth)?;
    thread::scope(|scope| {
        let parser = thread::Builder::new().stack_size(PARSER_STACK_SIZE).spawn_scoped(scope, || parse(text));
        parser.map_err(CompileError::Thread)?.join().unwrap_or_else(|payload| panic::resume_unwind(payload))
    })
}

fn parse(text: &str) -> Result<Program, CompileError> {
    let program = ENV.compile(text).map_err(|errors| {
        CompileError::Syntax(errors.errors.first().map_or_else(String::new, |error| {
            let hint = if error.msg.contains("error at: '=") { "; equality is ==" } else { "" };
            format!(" at its line {}, column {}: {}{hint}", error.pos.0, error.pos.1, error.msg)
        }))
    })?;
    let references = program.references();
    let is_known = |name: &&str| [&FIELDS[..], &NAMESPACES, &TYPES].iter().any(|names| names.contains(name));
    if let Some(unknown) = references.variables().into_iter().filter(|name| !is_known(name)).min() {
        return Err(CompileError::UnknownVariable(unknown.into()));
    }
    let mut pending = vec![(program.expression(), 1)];
    while let Some((node, depth)) = pending.pop() {
        if depth > MAX_TREE_DEPTH {
            return Err(CompileError::TreeDepth);
        }
        check_call(node)?;
        pending.extend(children(node).into_iter().map(|child| (child, depth + 1)));
    }
    Ok(program)
}

fn check_call(node: &IdedExpr) -> Result<(), CompileError> {
    let Expr::Call(call) = &node.expr else { return Ok(()) };
    let name = call.func_name.as_str();
    let is_operator = !name.starts_with(|first: char| first.is_ascii_alphabetic()) || name.contains('@');
    let in_a_namespace =
        || NAMESPACES.iter().any(|namespace| ENV.function(&format!("{namespace}.{name}")).is_some());
    if !is_operator && name != "matches" && ENV.function(name).is_none() && !in_a_namespace() {
        return Err(CompileError::UnknownFunction(name.into()));
    }
    match call.args.last().map(|last| &last.expr) {
        Some(Expr::Literal(LiteralValue::String(text))) if name == "matches" => {
            pattern::compile(text.inner()).map(drop).map_err(CompileError::Pattern)
        }
        _ => Ok(()),
    }
}

pub(super) struct Function<'a> {
    /// With its namespace, as in `math.abs`.
    pub(super) name: Cow<'a, str>,
    pub(super) receiver: Option<&'a IdedExpr>,
}

/// The parser cannot tell a namespace from a receiver.
pub(super) fn resolve_function(call: &CallExpr) -> Function<'_> {
    let receiver = call.target.as_deref();
    if let Some(Expr::Ident(namespace)) = receiver.map(|receiver| &receiver.expr)
        && let namespace = namespace.trim_start_matches('.')
        && NAMESPACES.contains(&namespace)
        && let name = format!("{namespace}.{}", call.func_name)
        && ENV.function(&name).is_some()
    {
        return Function { name: name.into(), receiver: None };
    }
    Function { name: call.func_name.trim_start_matches('.').into(), receiver }
}

pub(super) fn find_type(name: &str) -> Option<&'static str> {
    TYPES.into_iter().find(|known| *known == name)
}

/// `google.protobuf.Timestamp` or `google.protobuf.Duration`.
pub(super) fn find_qualified_type(select: &SelectExpr) -> Option<&'static str> {
    let Expr::Select(package) = &select.operand.expr else { return None };
    if package.field != "protobuf" || !matches!(&package.operand.expr, Expr::Ident(root) if root == "google")
    {
        return None;
    }
    [TIMESTAMP_TYPE, DURATION_TYPE].into_iter().find(|name| name.rsplit('.').next() == Some(&select.field))
}

/// Whether the loop only binds its accumulator as a variable, as `optMap` does.
pub(super) fn is_binding(comprehension: &ComprehensionExpr) -> bool {
    matches!(&comprehension.iter_range.expr, Expr::List(list) if list.elements.is_empty())
}

/// The step of `map` or `filter`, which the parser expands to `guard ? result + [item] : result`.
pub(super) struct AppendStep<'a> {
    pub(super) guard: Option<&'a IdedExpr>,
    pub(super) item: &'a IdedExpr,
}

impl<'a> AppendStep<'a> {
    pub(super) fn of(comprehension: &'a ComprehensionExpr) -> Option<Self> {
        let get_arguments = |node: &'a IdedExpr, operator: &str| match &node.expr {
            Expr::Call(call) if call.func_name == operator => Some(&call.args[..]),
            _ => None,
        };
        let conditional = get_arguments(&comprehension.loop_step, operators::CONDITIONAL);
        let addition = conditional.map_or(Some(&comprehension.loop_step), |arguments| arguments.get(1))?;
        let [_, IdedExpr { expr: Expr::List(items), .. }] = get_arguments(addition, operators::ADD)? else {
            return None;
        };
        Some(Self { guard: conditional.and_then(<[_]>::first), item: items.elements.first()? })
    }
}

pub(super) fn children(node: &IdedExpr) -> Vec<&IdedExpr> {
    match &node.expr {
        Expr::Call(call) => call.target.as_deref().into_iter().chain(&call.args).collect(),
        Expr::Comprehension(each) => {
            vec![&each.iter_range, &each.accu_init, &each.loop_cond, &each.loop_step, &each.result]
        }
        Expr::List(list) => list.elements.iter().collect(),
        Expr::Select(select) => vec![&select.operand],
        Expr::Map(MapExpr { entries }) | Expr::Struct(StructExpr { entries, .. }) => {
            let entries = entries.iter().map(|entry| match &entry.expr {
                EntryExpr::MapEntry(entry) => vec![&entry.key, &entry.value],
                EntryExpr::StructField(field) => vec![&field.value],
            });
            entries.flatten().collect()
        }
        Expr::Ident(_) | Expr::Literal(_) | Expr::Unspecified => Vec::new(),
    }
}
