//! `matches`, with compiled regular expressions kept. The library's own compiles its pattern on every call.
//!
//! What a search is charged depends only on its evaluation, and never on what a shared cache holds.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, OnceLock};

use moka::sync::Cache;
use regex_automata::hybrid::dfa::{self, DFA};
use regex_automata::nfa::thompson::{self, WhichCaptures};
use regex_automata::{Input, meta};
use regex_syntax::hir::{Hir, HirKind};

use super::budget::Budget;
use super::error::{EvalError, excerpt};

const MAX_COMPILED_SIZE: usize = 1 << 20;
/// Compiling a pattern takes as long as many operators, and Unicode classes make each byte of it dear.
const COMPILE_STEPS: usize = 20_000;
const COMPILE_STEPS_PER_BYTE: usize = 1000;
/// Searches are charged their worst case, which needs no setup, until that adds up to this many bytes read.
const MAX_UNMETERED_SIZE: usize = 16 << 20;
/// Computing a DFA transition takes this, and time in proportion to the size of its states.
const TRANSITION_STEPS: usize = 4;
const STATE_BYTES_PER_STEP: usize = 8;

#[derive(Debug, thiserror::Error)]
pub(super) enum PatternError {
    #[error("{}", .0.to_string().split_whitespace().collect::<Vec<_>>().join(" "))]
    Syntax(#[source] Box<regex_syntax::Error>),
    #[error(
        "the compiled regex exceeds the size limit of {MAX_COMPILED_SIZE} bytes; use smaller repetition counts"
    )]
    TooLarge(#[source] Box<meta::BuildError>),
}

pub(super) struct Pattern {
    regex: meta::Regex,
    /// With repetitions written out. A search may visit each of them at every byte of the text.
    position_count: usize,
    /// Built for the first metered search.
    dfa: OnceLock<Option<DFA>>,
}

pub(super) fn compile(source: &str) -> Result<Arc<Pattern>, Arc<PatternError>> {
    static COMPILED: LazyLock<Cache<String, Arc<Pattern>>> = LazyLock::new(|| Cache::new(256));
    COMPILED.try_get_with_by_ref(source, || {
        let tree = regex_syntax::parse(source).map_err(|error| PatternError::Syntax(error.into()))?;
        let config = meta::Config::new()
            .nfa_size_limit(Some(MAX_COMPILED_SIZE))
            .which_captures(WhichCaptures::Implicit);
        let regex = meta::Builder::new().configure(config).build_from_hir(&tree);
        let regex = regex.map_err(|error| PatternError::TooLarge(error.into()))?;
        Ok(Arc::new(Pattern { regex, position_count: count_positions(&tree), dfa: OnceLock::new() }))
    })
}

fn build_dfa(source: &str) -> Option<DFA> {
    DFA::builder()
        .configure(DFA::config().unicode_word_boundary(true).skip_cache_capacity_check(true))
        .thompson(thompson::Config::new().which_captures(WhichCaptures::None))
        .build(source)
        .ok()
}

fn count_positions(tree: &Hir) -> usize {
    match tree.kind() {
        HirKind::Repetition(repetition) => {
            let count = repetition.max.unwrap_or(repetition.min).max(1) as usize;
            count.saturating_mul(count_positions(&repetition.sub))
        }
        HirKind::Literal(literal) => literal.0.len().div_ceil(4),
        other => other.subs().iter().map(count_positions).fold(1, usize::saturating_add),
    }
}

/// Keeps each pattern of one evaluation, so that none is compiled twice when the shared cache evicts it.
#[derive(Default)]
pub(super) struct Matcher {
    patterns: HashMap<Box<str>, RetainedPattern>,
    unmetered_size: usize,
}

struct RetainedPattern {
    pattern: Arc<Pattern>,
    search: Option<Box<MeteredSearch>>,
}

impl Matcher {
    pub(super) fn is_match(
        &mut self,
        text: &str,
        source: &str,
        is_literal: bool,
        budget: &mut Budget,
    ) -> Result<bool, EvalError> {
        budget.charge_scan(source.len())?;
        let RetainedPattern { pattern, search } = match self.patterns.get_mut(source) {
            Some(retained) => retained,
            None => {
                let pattern = if is_literal {
                    compile(source).map_err(|error| to_eval_error(&error))?
                } else {
                    compile_computed(source, budget)?
                };
                self.patterns.entry(source.into()).or_insert(RetainedPattern { pattern, search: None })
            }
        };
        let worst_case_size = text.len().saturating_mul(pattern.position_count);
        if worst_case_size <= MAX_UNMETERED_SIZE - self.unmetered_size {
            self.unmetered_size += worst_case_size;
        } else if let Some(dfa) = pattern.dfa.get_or_init(|| build_dfa(source)) {
            let search = match search {
                Some(search) => search,
                None => search.insert(MeteredSearch::new(dfa, budget)?.into()),
            };
            if let Some(is_match) = search.run(dfa, text, budget)? {
                return Ok(is_match);
            }
        }
        budget.charge_scan(worst_case_size)?;
        Ok(pattern.regex.is_match(text))
    }
}

/// An invalid pattern is not kept, so each attempt is charged.
fn compile_computed(source: &str, budget: &mut Budget) -> Result<Arc<Pattern>, EvalError> {
    budget.charge_steps(COMPILE_STEPS + COMPILE_STEPS_PER_BYTE * source.len())?;
    let compiled = compile(source);
    budget.charge_bytes(match &compiled {
        Ok(pattern) => pattern.regex.memory_usage(),
        Err(error) if matches!(**error, PatternError::TooLarge(_)) => MAX_COMPILED_SIZE,
        Err(_) => 0,
    })?;
    compiled.map_err(|error| to_eval_error(&error))
}

/// Runs a lazy DFA, and charges for the transitions that it has to compute.
struct MeteredSearch {
    cache: dfa::Cache,
    charged_size: usize,
    /// The size of a state is known only when it is added, so the largest stands for all.
    max_state_size: usize,
}

impl MeteredSearch {
    fn new(dfa: &DFA, budget: &mut Budget) -> Result<Self, EvalError> {
        let cache = dfa.create_cache();
        let charged_size = cache.memory_usage();
        budget.charge_bytes(dfa.get_nfa().memory_usage() + charged_size)?;
        Ok(Self { cache, charged_size, max_state_size: 0 })
    }

    /// `None` if a DFA cannot decide, as for a Unicode `\b` in text that is not ASCII.
    fn run(&mut self, dfa: &DFA, text: &str, budget: &mut Budget) -> Result<Option<bool>, EvalError> {
        budget.charge_scan(text.len())?;
        let start =
            self.charge_growth(dfa, budget, |cache| dfa.start_state_forward(cache, &Input::new(text)).ok())?;
        let Some(mut state) = start.filter(|state| !state.is_tagged()) else { return Ok(None) };
        for (index, byte) in text.bytes().enumerate() {
            let mut next = dfa.next_state_untagged(&self.cache, state, byte);
            if next.is_unknown() {
                let computed =
                    self.charge_growth(dfa, budget, |cache| dfa.next_state(cache, state, byte).ok())?;
                let Some(computed) = computed else { return Ok(None) };
                next = computed;
            }
            if next.is_tagged() {
                // A match state comes one byte late. An empty match inside a character does not count.
                let is_decided = next.is_dead() || (next.is_match() && text.is_char_boundary(index));
                return Ok(is_decided.then_some(next.is_match()));
            }
            state = next;
        }
        let end = self.charge_growth(dfa, budget, |cache| dfa.next_eoi_state(cache, state).ok())?;
        Ok(end.map(|state| state.is_match()))
    }

    fn charge_growth<T>(
        &mut self,
        dfa: &DFA,
        budget: &mut Budget,
        compute_state: impl FnOnce(&mut dfa::Cache) -> T,
    ) -> Result<T, EvalError> {
        let size_before = self.cache.memory_usage();
        let state = compute_state(&mut self.cache);
        let size = self.cache.memory_usage();
        // Each state also has a row in the transition table, which costs little to fill.
        let row_size = size_of::<u32>() << dfa.byte_classes().stride2();
        self.max_state_size = self.max_state_size.max(size.saturating_sub(size_before + row_size));
        budget.charge_steps(TRANSITION_STEPS + self.max_state_size / STATE_BYTES_PER_STEP)?;
        budget.charge_bytes(size.saturating_sub(self.charged_size))?;
        self.charged_size = self.charged_size.max(size);
        Ok(state)
    }
}

fn to_eval_error(error: &PatternError) -> EvalError {
    EvalError::Function { function: "matches".into(), detail: excerpt(&error.to_string()) }
}
