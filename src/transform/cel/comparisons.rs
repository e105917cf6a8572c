//! Finds comparisons that no message can satisfy, from the types that are known before any message comes.

use cel::IdedExpr;
use cel::common::ast::{CallExpr, ComprehensionExpr, EntryExpr, Expr, LiteralValue, operators as op};

use super::language::{self, AppendStep};

/// More alternatives than this are treated as unknown, which bounds the analysis.
const MAX_ALTERNATIVES: usize = 256;
#[rustfmt::skip]
const STRING_FUNCTIONS: [&str; 12] = [
    "string", "charAt", "format", "join", "lowerAscii", "upperAscii", "replace", "reverse", "substring", "trim",
    "base64.encode", "strings.quote",
];
#[rustfmt::skip]
const NUMBER_FUNCTIONS: [&str; 20] = [
    "int", "uint", "double", "size", "indexOf", "lastIndexOf", "getFullYear", "getMonth", "getDate", "getDayOfMonth",
    "getDayOfWeek", "getDayOfYear", "getHours", "getMinutes", "getSeconds", "getMilliseconds",
    op::MULTIPLY, op::DIVIDE, op::MODULO, op::NEGATE,
];
#[rustfmt::skip]
const BOOL_FUNCTIONS: [&str; 12] = [
    "bool", "contains", "startsWith", "endsWith", "matches", "hasValue", "math.isInf", "math.isNaN", "math.isFinite",
    op::LOGICAL_AND, op::LOGICAL_OR, op::LOGICAL_NOT,
];

#[derive(Debug, thiserror::Error)]
pub(super) enum ComparisonError {
    #[error(
        "subscription and topic are full names that begin with \"projects/\", so neither is ever {0:?}; \
         use the full name, or endsWith(\"/{0}\")"
    )]
    ShortResourceName(String),
    #[error("it compares {left} with {right}, which never match; {advice}")]
    TypeMismatch { left: &'static str, right: &'static str, advice: &'static str },
}

/// An attribute name that an expression spells out.
pub(crate) struct AttributeName {
    pub(crate) name: String,
    /// False if it is compared with the keys of `attributes` as a string, so that its letter case matters.
    pub(crate) is_lookup: bool,
}

#[derive(Clone, PartialEq)]
enum Type<'a> {
    Unknown,
    Literal(&'a LiteralValue),
    /// By its name in messages.
    Scalar(&'static str),
    /// `subscription` or `topic`: a full name, or empty.
    ResourceName,
    AttributeName,
    /// A type as a value, by its name in CEL.
    Named(&'static str),
    Attributes,
    /// Of its elements.
    List(Types<'a>),
    /// Of its keys.
    Map(Types<'a>),
    Optional(Types<'a>),
}

/// A value has one of these types.
type Types<'a> = Vec<Type<'a>>;

impl Type<'_> {
    /// Values whose types have different names are never equal.
    fn name(&self) -> Option<&'static str> {
        Some(match self {
            Self::Unknown => return None,
            Self::Scalar(name) => name,
            Self::Literal(LiteralValue::Null) => "null",
            Self::Literal(LiteralValue::Boolean(_)) => "a bool",
            Self::Literal(LiteralValue::Bytes(_)) => "bytes",
            Self::Literal(LiteralValue::String(_)) | Self::ResourceName | Self::AttributeName => "a string",
            Self::Literal(_) => "a number",
            Self::Named(_) => "a type",
            Self::List(_) => "a list",
            Self::Attributes | Self::Map(_) => "a map",
            Self::Optional(_) => "an optional",
        })
    }
}

/// Gives the attribute names that the expression uses. An error says which comparison cannot hold.
pub(super) fn check(root: &IdedExpr) -> Result<Vec<AttributeName>, ComparisonError> {
    let mut checker = Checker { locals: Vec::new(), attribute_names: Vec::new() };
    checker.infer(root)?;
    Ok(checker.attribute_names)
}

struct Local<'a> {
    name: &'a str,
    types: Types<'a>,
}

struct Checker<'a> {
    locals: Vec<Local<'a>>,
    attribute_names: Vec<AttributeName>,
}

impl<'a> Checker<'a> {
    fn infer(&mut self, node: &'a IdedExpr) -> Result<Types<'a>, ComparisonError> {
        let types = match &node.expr {
            Expr::Literal(literal) => vec![Type::Literal(literal)],
            Expr::Ident(name) => self.look_up(name),
            Expr::Select(select) => {
                let container = self.infer(&select.operand)?;
                let selected = self.select(&container, Some(&select.field));
                if select.test { vec![Type::Scalar("a bool")] } else { selected }
            }
            Expr::Call(call) => self.infer_call(call)?,
            Expr::List(list) => {
                let elements = self.infer_all(&list.elements)?.concat();
                vec![Type::List(if list.optional_indices.is_empty() {
                    elements
                } else {
                    vec![Type::Unknown]
                })]
            }
            Expr::Map(map) => {
                let mut keys = Vec::new();
                for entry in &map.entries {
                    if let EntryExpr::MapEntry(entry) = &entry.expr {
                        keys.extend(self.infer(&entry.key)?);
                        self.infer(&entry.value)?;
                    }
                }
                vec![Type::Map(keys)]
            }
            Expr::Comprehension(each) => self.infer_loop(each)?,
            Expr::Struct(_) | Expr::Unspecified => vec![Type::Unknown],
        };
        Ok(if count_types(&types) > MAX_ALTERNATIVES { vec![Type::Unknown] } else { types })
    }

    fn infer_loop(&mut self, each: &'a ComprehensionExpr) -> Result<Types<'a>, ComparisonError> {
        let elements = element_types(&self.infer(&each.iter_range)?);
        let initial = self.infer(&each.accu_init)?;
        let accumulator = if language::is_binding(each) {
            initial
        } else {
            vec![get_common_name(&initial).map_or(Type::Unknown, Type::Scalar)]
        };
        let local_count = self.locals.len();
        self.locals.push(Local { name: &each.accu_var, types: accumulator });
        self.locals.push(Local { name: &each.iter_var, types: elements });
        let types = if let Some(step) = AppendStep::of(each) {
            self.infer_all(step.guard)?;
            vec![Type::List(self.infer(step.item)?)]
        } else {
            self.infer(&each.loop_step)?;
            self.infer(&each.result)?
        };
        self.locals.truncate(local_count);
        Ok(types)
    }

    fn infer_all(
        &mut self,
        nodes: impl IntoIterator<Item = &'a IdedExpr>,
    ) -> Result<Vec<Types<'a>>, ComparisonError> {
        nodes.into_iter().map(|node| self.infer(node)).collect()
    }

    fn look_up(&self, name: &str) -> Types<'a> {
        if let Some(local) = self.locals.iter().rfind(|local| local.name == name) {
            return local.types.clone();
        }
        vec![match name.trim_start_matches('.') {
            "attributes" => Type::Attributes,
            "subscription" | "topic" => Type::ResourceName,
            "message_id" | "ordering_key" => Type::Scalar("a string"),
            "delivery_attempt" => Type::Scalar("a number"),
            "receive_time" => Type::Scalar("a timestamp"),
            "publish_time" => return vec![Type::Scalar("a timestamp"), Type::Scalar("null")],
            name if let Some(name) = language::find_type(name) => Type::Named(name),
            _ => Type::Unknown,
        }]
    }

    fn select(&mut self, container: &[Type<'a>], key: Option<&str>) -> Types<'a> {
        match container {
            [Type::Attributes] => {
                self.attribute_names
                    .extend(key.map(|name| AttributeName { name: name.into(), is_lookup: true }));
                vec![Type::Scalar("a string")]
            }
            [Type::List(elements)] => elements.clone(),
            [Type::Optional(_)] => vec![Type::Optional(vec![Type::Unknown])],
            _ => vec![Type::Unknown],
        }
    }

    fn infer_call(&mut self, call: &'a CallExpr) -> Result<Types<'a>, ComparisonError> {
        let function = language::resolve_function(call);
        let arguments = self.infer_all(function.receiver.into_iter().chain(&call.args))?;
        let name = match (&*function.name, &arguments[..]) {
            (op::INDEX, [container, key]) => return Ok(self.select(container, as_text(key))),
            (op::OPT_INDEX | op::OPT_SELECT, [container, key]) => {
                let selected = self.select(container, as_text(key));
                return Ok(if let [Type::Optional(_)] = container[..] {
                    selected
                } else {
                    vec![Type::Optional(selected)]
                });
            }
            (op::CONDITIONAL, [_, if_true, if_false]) => return Ok([&if_true[..], if_false].concat()),
            ("or", [first, second]) => return Ok([&first[..], second].concat()),
            ("value", [optional]) => return Ok(unwrap_types(optional)),
            ("orValue", [optional, default]) => return Ok([&unwrap_types(optional)[..], default].concat()),
            ("optional.none", []) => return Ok(vec![Type::Optional(Vec::new())]),
            ("optional.of" | "optional.ofNonZeroValue", [inner]) => {
                return Ok(vec![Type::Optional(inner.clone())]);
            }
            ("split", _) => return Ok(vec![Type::List(vec![Type::Scalar("a string")])]),
            (op::IN, [item, container]) if container[..] == [Type::Attributes] => {
                self.select(container, as_text(item));
                self.check_comparison(item, &[Type::Scalar("a string")])?;
                "a bool"
            }
            (op::IN, [item, container]) => {
                self.check_comparison(item, &element_types(container)).map(|()| "a bool")?
            }
            // Redundant after has(), but harmless.
            (op::NOT_EQUALS, [value, null])
                if null[..] == [Type::Literal(&LiteralValue::Null)] && !is_optional(value) =>
            {
                "a bool"
            }
            (op::EQUALS | op::NOT_EQUALS, [left, right]) => {
                self.check_comparison(left, right).map(|()| "a bool")?
            }
            (op::LESS | op::LESS_EQUALS | op::GREATER | op::GREATER_EQUALS, [left, right]) => {
                check_types(left, right).map(|()| "a bool")?
            }
            (op::ADD, [left, right])
                if let ([Type::List(left)], [Type::List(right)]) = (&left[..], &right[..]) =>
            {
                return Ok(vec![Type::List([&left[..], right].concat())]);
            }
            // Both operands have the result's type, so either tells it.
            (op::ADD | op::SUBSTRACT, [left, right])
                if let Some(name @ ("a string" | "a number" | "bytes")) =
                    get_common_name(left).or(get_common_name(right)) =>
            {
                name
            }
            (op::ADD | op::SUBSTRACT, [left, right])
                if get_common_name(right) == Some("a duration")
                    && let Some(name) = get_common_name(left) =>
            {
                name
            }
            ("type", [value]) if get_common_name(value) == Some("a string") => {
                return Ok(vec![Type::Named("string")]);
            }
            ("type", _) => "a type",
            ("bytes" | "base64.decode", _) => "bytes",
            ("timestamp", _) => "a timestamp",
            ("duration", _) => "a duration",
            (name, _) if STRING_FUNCTIONS.contains(&name) => "a string",
            (name, _) if BOOL_FUNCTIONS.contains(&name) => "a bool",
            (name, _) if NUMBER_FUNCTIONS.contains(&name) || name.starts_with("math.") => "a number",
            _ => return Ok(vec![Type::Unknown]),
        };
        Ok(vec![Type::Scalar(name)])
    }

    fn check_comparison(&mut self, left: &[Type<'a>], right: &[Type<'a>]) -> Result<(), ComparisonError> {
        for (variable, other) in [(left, right), (right, left)] {
            let texts: Option<Vec<_>> =
                other.iter().map(|each| as_text(std::slice::from_ref(each))).collect();
            let Some(texts) = texts.filter(|texts| !texts.is_empty()) else { continue };
            let is_short = |text: &&str| !text.is_empty() && !text.starts_with("projects/");
            match variable {
                [Type::AttributeName] => self.attribute_names.extend(
                    texts.iter().map(|name| AttributeName { name: (*name).into(), is_lookup: false }),
                ),
                [Type::ResourceName] if texts.iter().all(is_short) => {
                    return Err(ComparisonError::ShortResourceName(texts[0].into()));
                }
                _ => {}
            }
        }
        check_types(left, right)
    }
}

fn check_types(left: &[Type<'_>], right: &[Type<'_>]) -> Result<(), ComparisonError> {
    let mut result = Ok(());
    for (left, right) in left.iter().flat_map(|left| right.iter().map(move |right| (left, right))) {
        let pair_result = match (left, right) {
            _ if let (Some(left), Some(right)) = (left.name(), right.name())
                && left != right =>
            {
                Err(describe_mismatch(left, right))
            }
            // In `attributes.?version.orValue(0) == 2`, the default does not make it possible.
            (Type::Literal(left), Type::Literal(right)) if left != right => continue,
            (Type::Named(left), Type::Named(right)) if left != right => Err(describe_mismatch(left, right)),
            (Type::Optional(left), Type::Optional(right)) | (Type::List(left), Type::List(right)) => {
                if left.is_empty() != right.is_empty() {
                    continue;
                }
                check_types(left, right)
            }
            _ => Ok(()),
        };
        if pair_result.is_ok() {
            return Ok(());
        }
        result = result.and(pair_result);
    }
    result
}

fn describe_mismatch(left: &'static str, right: &'static str) -> ComparisonError {
    let names = [left, right];
    let advice = if names.contains(&"an optional") {
        "take the optional's value with orValue(), or test it with hasValue()"
    } else if names.contains(&"a type") {
        "write a type without quotes, as in type(data.id) == string"
    } else if names.contains(&"null") {
        "test for a missing key with has()"
    } else if names.contains(&"a timestamp") {
        "convert the other side with timestamp()"
    } else {
        "attributes are always strings, so quote the other side, or convert one with int(), double() or string()"
    };
    ComparisonError::TypeMismatch { left, right, advice }
}

fn get_common_name(types: &[Type<'_>]) -> Option<&'static str> {
    types.first()?.name().filter(|name| types.iter().all(|each| each.name() == Some(name)))
}

fn as_text<'a>(types: &[Type<'a>]) -> Option<&'a str> {
    if let [Type::Literal(LiteralValue::String(text))] = types { Some(text.inner()) } else { None }
}

fn is_optional(types: &[Type<'_>]) -> bool {
    matches!(types, [Type::Optional(_)])
}

fn element_types<'a>(container: &[Type<'a>]) -> Types<'a> {
    match container {
        [Type::List(elements) | Type::Map(elements)] => elements.clone(),
        [Type::Attributes] => vec![Type::AttributeName],
        _ => vec![Type::Unknown],
    }
}

fn unwrap_types<'a>(optional: &[Type<'a>]) -> Types<'a> {
    let unwrap =
        |each: &Type<'a>| if let Type::Optional(inner) = each { inner.clone() } else { vec![Type::Unknown] };
    optional.iter().flat_map(unwrap).collect()
}

fn count_types(types: &[Type<'_>]) -> usize {
    let count = |each: &Type<'_>| match each {
        Type::List(inner) | Type::Map(inner) | Type::Optional(inner) => 1 + count_types(inner),
        _ => 1,
    };
    types.iter().map(count).sum()
}
