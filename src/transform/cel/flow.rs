//! Which parts of a message can reach which parts of an expression's result.
//!
//! The analysis errs toward more: the result of a function that it does not know depends on all of its arguments.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use cel::IdedExpr;
use cel::common::ast::{CallExpr, ComprehensionExpr, EntryExpr, Expr, LiteralValue, operators as op};

use super::language::{self, AppendStep};
use crate::message::FIELDS;

/// A larger flow is replaced by the variables that it reads, since nested loops can double it at each level.
const MAX_FLOW_SIZE: usize = 20_000;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Segment {
    /// A key, or a list index in decimal.
    Key(String),
    Any,
    /// The number of elements, which reveals none of them.
    Size,
    /// Whether the value is there, and not null.
    Presence,
}

impl Segment {
    fn can_equal(&self, other: &Self) -> bool {
        self == other || matches!((self, other), (Self::Any, Self::Key(_)) | (Self::Key(_), Self::Any))
    }
}

/// A part of a message: a variable, and the keys below it.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Input {
    pub(crate) variable: &'static str,
    segments: Vec<Segment>,
}

impl Input {
    /// Whether reading this can reveal all or part of `source`.
    pub(crate) fn can_reveal(&self, source: &Self) -> bool {
        // A personal column does not hide whether it has a value. It does hide which keys that value has.
        if self.is_presence() && !source.is_presence() && source.segments.len() + 1 >= self.segments.len() {
            return false;
        }
        self.variable == source.variable
            && self.segments.iter().zip(&source.segments).all(|(left, right)| left.can_equal(right))
    }

    fn is_presence(&self) -> bool {
        self.segments.last() == Some(&Segment::Presence)
    }

    fn select(&self, segment: &Segment) -> Self {
        let mut input = self.clone();
        input.segments.push(match segment {
            // An unwrapped route finds an attribute in any letter case.
            Segment::Key(name) if self.variable == "attributes" => Segment::Key(name.to_ascii_lowercase()),
            other => other.clone(),
        });
        input
    }
}

impl fmt::Display for Input {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.variable)?;
        let end = self.segments.iter().rposition(|segment| matches!(segment, Segment::Key(_)));
        self.segments[..end.map_or(0, |index| index + 1)].iter().try_for_each(|segment| match segment {
            Segment::Key(key) => write!(f, ".{key}"),
            _ => f.write_str(".*"),
        })
    }
}

/// Where a value can come from.
#[derive(Debug, Clone, Default)]
pub(crate) struct Flow {
    /// It can be one of these, unchanged.
    copies: BTreeSet<Input>,
    /// It can be a list or a map that the expression built, with these members.
    members: BTreeMap<Segment, Flow>,
    /// Any part of it can be computed from these.
    operands: BTreeSet<Input>,
    /// These can decide which value it is.
    conditions: BTreeSet<Input>,
}

impl Flow {
    pub(super) fn of(root: &IdedExpr) -> Self {
        Analyzer { locals: Vec::new() }.analyze(root)
    }

    pub(crate) fn of_variable(variable: &'static str) -> Self {
        Self { copies: [Input { variable, segments: Vec::new() }].into(), ..Self::default() }
    }

    pub(crate) fn select_key(&self, key: &str) -> Self {
        self.select(&Segment::Key(key.into()))
    }

    /// All that the value can reveal something of.
    pub(crate) fn all_inputs(&self) -> BTreeSet<Input> {
        let mut inputs = self.flatten();
        inputs.operands.append(&mut inputs.conditions);
        inputs.operands
    }

    /// What the value is made of. If that is only constants, what chooses among them.
    pub(crate) fn sources(&self) -> BTreeSet<Input> {
        let inputs = self.flatten();
        if inputs.operands.is_empty() { inputs.conditions } else { inputs.operands }
    }

    fn merge(mut self, other: Self) -> Self {
        self.copies.extend(other.copies);
        self.operands.extend(other.operands);
        self.conditions.extend(other.conditions);
        other.members.into_iter().fold(self, |flow, (segment, member)| flow.with_member(segment, member))
    }

    fn with_member(mut self, segment: Segment, member: Self) -> Self {
        let earlier = self.members.remove(&segment).unwrap_or_default();
        self.members.insert(segment, earlier.merge(member));
        self
    }

    fn with_condition(mut self, condition: &Self) -> Self {
        self.conditions.extend(condition.all_inputs());
        self
    }

    /// For an index key, a loop's guard or a choice among constants, whose value can be read off the result.
    fn with_selector(mut self, selector: &Self) -> Self {
        self.operands.extend(selector.all_inputs().into_iter().filter(|input| !input.is_presence()));
        self.with_condition(selector)
    }

    fn select(&self, segment: &Segment) -> Self {
        let copies = self.copies.iter().map(|input| input.select(segment)).collect();
        let members = self.members.iter().filter(|(key, _)| key.can_equal(segment));
        members.fold(Self { copies, ..self.influence() }, |flow, (_, member)| flow.merge(member.clone()))
    }

    /// What bears on every part of the value.
    fn influence(&self) -> Self {
        Self { operands: self.operands.clone(), conditions: self.conditions.clone(), ..Self::default() }
    }

    fn presence(&self) -> Self {
        self.select(&Segment::Presence).flatten()
    }

    fn length(&self) -> Self {
        self.select(&Segment::Size).merge(self.select(&Segment::Any).influence()).flatten()
    }

    /// A value that is computed from all of this one.
    fn flatten(&self) -> Self {
        let mut flow = self.influence();
        flow.operands.extend(self.copies.iter().cloned());
        self.members.values().fold(flow, |flow, member| flow.merge(member.flatten()))
    }

    fn node_count(&self) -> usize {
        let own_size = 1 + self.copies.len() + self.operands.len() + self.conditions.len();
        own_size + self.members.values().map(Self::node_count).sum::<usize>()
    }

    fn widen_if_large(self) -> Self {
        if self.node_count() <= MAX_FLOW_SIZE {
            return self;
        }
        let variables = self.all_inputs().into_iter().map(|input| Input { segments: Vec::new(), ..input });
        Self { operands: variables.collect(), ..Self::default() }
    }
}

struct Local<'a> {
    name: &'a str,
    flow: Flow,
}

struct Analyzer<'a> {
    locals: Vec<Local<'a>>,
}

impl<'a> Analyzer<'a> {
    fn analyze(&mut self, node: &'a IdedExpr) -> Flow {
        let flow = match &node.expr {
            Expr::Ident(name) => match self.locals.iter().rfind(|local| local.name == name) {
                Some(local) => local.flow.clone(),
                None => {
                    let variable = FIELDS.into_iter().find(|field| *field == name.trim_start_matches('.'));
                    variable.map(Flow::of_variable).unwrap_or_default()
                }
            },
            Expr::Select(select) => {
                let member = self.analyze(&select.operand).select_key(&select.field);
                if select.test { member.presence() } else { member }
            }
            Expr::Call(call) => self.analyze_call(call),
            Expr::List(list) => {
                list.elements.iter().enumerate().fold(Flow::default(), |flow, (index, element)| {
                    let is_fixed = list.optional_indices.is_empty();
                    let member = self.analyze(element);
                    // An optional element shifts those after it.
                    let flow = if is_fixed { flow } else { flow.with_condition(&member.presence()) };
                    let segment = if is_fixed { Segment::Key(index.to_string()) } else { Segment::Any };
                    flow.with_member(segment, member).widen_if_large()
                })
            }
            Expr::Map(map) => map.entries.iter().fold(Flow::default(), |flow, entry| match &entry.expr {
                EntryExpr::MapEntry(entry) => {
                    let flow = flow.merge(self.analyze(&entry.key).flatten());
                    flow.with_member(to_segment(&entry.key), self.analyze(&entry.value)).widen_if_large()
                }
                EntryExpr::StructField(field) => flow.merge(self.analyze(&field.value).flatten()),
            }),
            Expr::Comprehension(comprehension) => self.analyze_loop(comprehension),
            _ => self.analyze_operands(node),
        };
        flow.widen_if_large()
    }

    fn analyze_operands(&mut self, node: &'a IdedExpr) -> Flow {
        let children = language::children(node).into_iter();
        children.fold(Flow::default(), |flow, child| flow.merge(self.analyze(child).flatten()))
    }

    fn analyze_call(&mut self, call: &'a CallExpr) -> Flow {
        let function = language::resolve_function(call);
        let nodes: Vec<_> = function.receiver.into_iter().chain(&call.args).collect();
        let arguments: Vec<_> = nodes.iter().map(|node| self.analyze(node)).collect();
        let is_null = |node: &&IdedExpr| matches!(node.expr, Expr::Literal(LiteralValue::Null));
        match (&*function.name, &arguments[..]) {
            (op::INDEX | op::OPT_INDEX | op::OPT_SELECT, [container, key]) => {
                container.select(&to_segment(nodes[1])).with_selector(key)
            }
            (op::CONDITIONAL, [condition, if_true, if_false]) => {
                let branches = if_true.clone().merge(if_false.clone());
                if branches.flatten().operands.is_empty() {
                    branches.with_selector(condition)
                } else {
                    branches.with_condition(condition)
                }
            }
            (op::EQUALS | op::NOT_EQUALS, [left, right]) if nodes.iter().any(is_null) => {
                left.presence().merge(right.presence())
            }
            ("hasValue", [optional]) => optional.presence(),
            ("size", [container]) => container.length(),
            ("dyn" | "optional.of" | "or" | "orValue" | "value", _) => {
                arguments.into_iter().fold(Flow::default(), Flow::merge)
            }
            _ => arguments.iter().map(Flow::flatten).fold(Flow::default(), Flow::merge),
        }
    }

    fn analyze_loop(&mut self, comprehension: &'a ComprehensionExpr) -> Flow {
        let range = self.analyze(&comprehension.iter_range);
        let initial = self.analyze(&comprehension.accu_init);
        let accumulator_index = self.locals.len();
        self.locals.push(Local { name: &comprehension.accu_var, flow: initial });
        self.locals.push(Local { name: &comprehension.iter_var, flow: range.select(&Segment::Any) });
        let flow = if let Some(step) = AppendStep::of(comprehension) {
            let guard = step.guard.map(|guard| self.analyze(guard)).unwrap_or_default();
            Flow::default().with_member(Segment::Any, self.analyze(step.item)).with_selector(&guard)
        } else if language::is_binding(comprehension) {
            self.analyze(&comprehension.result)
        } else {
            let steps = self.analyze(&comprehension.loop_cond).merge(self.analyze(&comprehension.loop_step));
            let accumulator = &mut self.locals[accumulator_index].flow;
            *accumulator = accumulator.clone().merge(steps).flatten();
            self.analyze(&comprehension.result)
        };
        self.locals.truncate(accumulator_index);
        flow.merge(range.influence()).with_condition(&range.length())
    }
}

fn to_segment(key: &IdedExpr) -> Segment {
    match &key.expr {
        Expr::Literal(LiteralValue::String(text)) => Segment::Key(text.inner().into()),
        Expr::Literal(LiteralValue::Int(index)) => Segment::Key(index.inner().to_string()),
        _ => Segment::Any,
    }
}
