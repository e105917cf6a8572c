use super::compute;
use crate::transform::cel::budget::{Budget, MAX_STEPS};
use crate::transform::cel::error::EvalError;
use crate::transform::cel::pattern::Matcher;

fn create_payload() -> String {
    serde_json::json!({ "list": vec![0; 20_000], "text": "a".repeat(1 << 20) }).to_string()
}

#[test]
fn unbounded_work_ends_at_the_step_limit_which_no_operator_absorbs() {
    let data = create_payload();
    for text in [
        "data.list.all(a, data.list.all(b, true)) || true",
        "data.list.exists(a, data.text.contains('b'))",
        "data.list.all(a, data.text == data.text)",
        "data.list.exists(a, data.text in {'a': 1})",
        "data.text.indexOf(data.text.substring(500000) + 'b')",
        r"('é' + data.text).matches(r'\b(a{100}){100}b')",
        "'a'.matches(data.text)",
    ] {
        let error = compute(text, &data).unwrap_err();
        assert_eq!(error, "it failed: it exceeded the limit of 20000000 steps for one evaluation", "{text}");
    }
}

#[test]
fn unbounded_allocation_ends_at_the_byte_limit() {
    let data = create_payload();
    for text in [
        &format!("size([data.text]{}[0]) > 0 || true", ".map(x, x + x)".repeat(40)),
        &format!("size([data.list]{}[0])", ".map(x, x + x)".repeat(40)),
        "data.text.replace('a', data.text)",
        "data.text.split('')",
        "data.list.map(a, '').join(data.text)",
        "'%s'.format([data.text.split('a', 40).map(a, data.text)])",
        "data.list.map(a, data.text)",
    ] {
        let error = compute(text, &data).unwrap_err();
        assert!(error.contains("limit of 67108864 bytes"), "{text}: {error}");
    }
}

#[test]
fn a_large_list_is_within_the_limits() {
    let data = serde_json::json!({ "list": vec![1; 300_000] }).to_string();
    let text = "data.list.all(n, n >= 0 && n < size(data.list)) ? size(data.list.map(n, n * 2)) : 0";
    assert_eq!(compute(text, &data).unwrap(), "300000");
}

#[test]
fn a_deep_payload_is_refused() {
    let data = "[".repeat(50_000) + &"]".repeat(50_000);
    assert!(compute("data", &data).unwrap_err().contains("more than 128 deep"));
}

#[test]
fn an_ordinary_pattern_on_a_large_text_is_within_the_limits() {
    const EMAIL: &str = "[A-Za-z0-9._%+-]{1,64}@[A-Za-z0-9.-]{1,255}[.][a-z]{2,}";
    let prose = "Größe of the order, as sent to us. ".repeat(60_000);
    for (pattern, suffix) in [("(?s)BEGIN.{0,1000}END", "BEGIN a END"), (EMAIL, "ann@example.com")] {
        let data = serde_json::json!({ "a": prose, "b": format!("{prose}{suffix}"), "parts": vec![&prose[..2220]; 1000] });
        let text = format!(
            "[data.a.matches('{pattern}'), data.b.matches('{pattern}'), data.parts.exists(p, p.matches('{pattern}'))]"
        );
        assert_eq!(compute(&text, &data.to_string()).as_deref(), Ok("[false,true,false]"), "{pattern}");
    }
}

#[test]
fn a_metered_search_gives_what_the_regex_crate_gives() {
    for pattern in
        ["^a", "b$", "^$", "(?m)^b$", r"\bé", r"\bb\b", r"(?-u:\B)", "(?i)É.", "a*", r"[^\s\S]", "a{2}b"]
    {
        for text in ["a", "aab", "a\nb\n", "a b", "aéa", " éa"] {
            let mut matcher = Matcher::default();
            let mut budget = Budget::new(0);
            // This uses up the allowance for unmetered searches.
            matcher.is_match(&"a".repeat(1 << 20), "a{16}", true, &mut budget).unwrap();
            let expected = regex::Regex::new(pattern).unwrap().is_match(text);
            assert_eq!(
                matcher.is_match(text, pattern, true, &mut budget).unwrap(),
                expected,
                "{pattern} {text:?}"
            );
        }
    }
}

#[test]
fn a_search_that_needs_a_new_state_for_each_byte_ends_at_the_step_limit() {
    let mut random = fastrand::Rng::with_seed(1);
    let text: String = (0..100_000).map(|_| if random.bool() { 'a' } else { 'b' }).collect();
    let mut budget = Budget::new(0);
    budget.charge_steps(MAX_STEPS - 100_000).unwrap();
    let result = Matcher::default().is_match(&text, "a[ab]{500}c", true, &mut budget);
    assert!(matches!(result, Err(EvalError::StepLimit(_))));
}

#[test]
fn computed_patterns_are_compiled_once_and_count_against_the_byte_limit() {
    let text = "data.texts.exists(text, data.patterns.exists(pattern, text.matches(pattern)))";
    let patterns: Vec<_> = (0..300).map(|index| format!("x{index}[a-z]{{200}}")).collect();
    let data = serde_json::json!({ "texts": vec!["a"; 100], "patterns": patterns });
    assert_eq!(compute(text, &data.to_string()).as_deref(), Ok("false"));

    for pattern in ["[a-z]{2000}", "[a-z]{100000}"] {
        let mut budget = Budget::new(0);
        budget.charge_bytes((64 << 20) - 10_000).unwrap();
        let result = Matcher::default().is_match("a", pattern, false, &mut budget);
        assert!(matches!(result, Err(EvalError::ByteLimit(_))), "{pattern}");
    }
}
