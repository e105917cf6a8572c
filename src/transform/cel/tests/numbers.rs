use super::compute;

#[test]
fn a_number_that_is_only_moved_keeps_its_text() {
    for number in
        ["4200000000.123456789", "123456789012345678901234567890", "1.50", "9.5E+1", "-0.0", "1e400"]
    {
        let data = format!(r#"{{"n": {number}, "list": [ {{"n":{number}}} ]}}"#);
        for text in [
            "data.n",
            "data.list[0].n",
            "data.?n.orValue(0)",
            "true ? dyn(data.n) : 0",
            "([1] + data.list.filter(each, true).map(each, each.n))[1]",
            "data.?n.optMap(n, {'a': n}).value().a",
        ] {
            assert_eq!(compute(text, &data).as_deref(), Ok(number), "{text}");
        }
        assert_eq!(compute("{'moved': data.list}", &data), Ok(format!(r#"{{"moved":[{{"n":{number}}}]}}"#)));
    }
}

#[test]
fn a_result_does_not_depend_on_how_a_number_is_spelled() {
    for (text, expected) in [
        ("data.spent / data.budget", "0.95"),
        ("data.spent / 2", "47.5"),
        ("190 / data.spent", "2"),
        ("(data.spent + data.budget) / 2", "97.5"),
        ("-data.spent / 2", "-47.5"),
        ("math.abs(data.spent) / 2", "47.5"),
        ("math.floor(data.spent) / 2", "47.5"),
        ("math.least(data.spent, data.budget) / 2", "47.5"),
        ("int(data.spent) / int(data.budget)", "0"),
        (
            "[data.spent + 1, data.spent - 0.5, data.spent * 1.5, data.spent % 10, 2u * data.spent]",
            "[96,94.5,142.5,5,190]",
        ),
        ("data.spent == 95 && data.spent == 95.0 && data.spent in [95u] && data.spent < 95.5", "true"),
        ("[data.spent] == [95] && type(data.spent) == int && !math.isNaN(data.spent)", "true"),
        ("[{95: 'a'}[data.spent], ['b'][data.spent - 95], {data.spent: 1}]", r#"["a","b",{"95":1}]"#),
        ("string(data.spent) + '%d %.1f'.format([data.spent, data.spent])", "9595 95.0"),
        ("'abcdefgh'.substring(data.budget - data.spent)", "fgh"),
        ("math.bitAnd(data.spent, 1)", "1"),
    ] {
        for (spent, budget) in [("95", "100"), ("95.0", "100.00"), ("9.5e1", "1E2"), ("950e-1", "100")] {
            let data = format!(r#"{{"spent":{spent},"budget":{budget}}}"#);
            assert_eq!(compute(text, &data).as_deref(), Ok(expected), "{text} of {data}");
        }
    }
}

#[test]
fn long_numbers_compare_and_print_exactly() {
    let data = r#"{"a":100000000000000000001,"b":100000000000000000002,"c":9007199254740993.0,"d":0.10}"#;
    assert_eq!(compute("data.a != data.b && data.a < data.b && data.d == 0.1", data).unwrap(), "true");
    assert_eq!(compute("math.greatest(data.a, data.b)", data).unwrap(), "100000000000000000002");
    assert_eq!(compute("string(data.a) + ' ' + string(data.d)", data).unwrap(), "100000000000000000001 0.1");
    assert_eq!(compute("data.map(n, int(n))", "[0.99999999999999999999,-1.5,-0.5]").unwrap(), "[0,-1,0]");
    assert!(compute("{data.a: 1}", data).unwrap_err().contains("a map key"));
    assert_eq!(compute("data.c + 0", data).unwrap(), "9007199254740993");
}

#[test]
fn arithmetic_without_a_right_answer_is_an_error() {
    let data = r#"{"half":0.5,"zero":0.0,"large":1e18,"huge":1e400}"#;
    for (text, expected) in [
        ("data.half / data.zero > 1", "division by zero"),
        ("int(data.large) * 100", "overflow"),
        ("data.large * data.large * data.large % 7", "overflow"),
        ("(data.large + data.half) % 10", "overflow"),
        ("uint(-data.large * 100)", "overflow"),
        ("timestamp(data.large + data.half)", "outside the years"),
        ("timestamp('2016-12-31T23:59:60Z')", "leap second"),
        ("data.huge > 1", "outside the range"),
    ] {
        assert!(compute(text, data).unwrap_err().contains(expected), "{text}");
    }
}

#[test]
fn division_has_one_meaning_whichever_operand_a_message_selects() {
    for (text, expected) in [
        ("math.least(data.spent, 100) / 200", "0.5"),
        ("math.greatest(data.zero, 1) / 2", "0.5"),
        ("data.?n.orValue(100) / data.?d.orValue(8)", "12.5"),
        ("(has(data.n) ? data.n : 1) / 2", "0.5"),
        ("data.?n.optMap(n, n * 2).orValue(1) / 2", "0.5"),
        ("data.?n.or(optional.of(1)).optMap(n, n / 2).value()", "0.5"),
        ("[data.zero, 1].map(n, n / 2)", "[0,0.5]"),
        ("{'a': data.?n.orValue(1)}.a / 2", "0.5"),
        (
            "[int(data.spent) / 4, uint(data.spent) / 4u, size(data) / 3, [7].map(data, data / 2)[0]]",
            "[37,37,0,3]",
        ),
        (
            "[timestamp(data.spent).getSeconds() / 4, (data.spent > 0 ? 7 : 5) / 2, [7][data.zero] / 2]",
            "[7,3,3]",
        ),
    ] {
        assert_eq!(compute(text, r#"{"spent":150,"zero":0}"#).as_deref(), Ok(expected), "{text}");
    }
}

#[test]
fn whole_numbers_beyond_64_bits_are_exact() {
    let data = r#"{"id":123456789012345678901234567890,"a":1e10,"b":2.0e10,"c":9007199254740993.5}"#;
    for (text, expected) in [
        ("data.id % 11", "7"),
        ("data.id % 10", "0"),
        ("string(-data.id - 1)", "-123456789012345678901234567891"),
        ("data.a * data.b", "200000000000000000000"),
        ("data.a * data.b + 1 - data.a * data.b", "1"),
        ("data.id * data.id > 1e58", "true"),
        ("[int(data.c), uint(data.c)]", "[9007199254740993,9007199254740993]"),
    ] {
        assert_eq!(compute(text, data).as_deref(), Ok(expected), "{text}");
    }
}

#[test]
fn times_keep_their_fraction() {
    let data = r#"{"ms":1767225600123,"us":1767225600123457,"s":1767225600.123456789,"before":-0.25}"#;
    for (text, expected) in [
        ("timestamp(data.ms / 1000)", "2026-01-01T00:00:00.123Z"),
        ("timestamp(data.us / 1000000)", "2026-01-01T00:00:00.123457Z"),
        ("timestamp(data.s)", "2026-01-01T00:00:00.123456789Z"),
        ("timestamp(data.before)", "1969-12-31T23:59:59.75Z"),
        ("duration('8760h0.000000001s')", "31536000.000000001s"),
        ("duration(string(duration('8760h0.000000001s')))", "31536000.000000001s"),
        ("duration('-0.5s')", "-0.5s"),
        ("duration('100s')", "100s"),
        ("duration('0s')", "0s"),
    ] {
        assert_eq!(compute(text, data), Ok(format!("{expected:?}")), "{text}");
    }
}
