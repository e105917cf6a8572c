//! The evaluator against the `cel` crate's own interpreter.

use std::sync::Arc;

use cel::{Context, Env, extensions};

use super::compute;

/// One on each line.
const EXPRESSIONS: &str = r#"
[7 / 2, -7 / 2, -7 % 2, 7u / 2u, 1.5 * 2.0, -(1 + 2), 2 - 3]
9223372036854775807 + 1
-9223372036854775808 / -1
0u - 1u
1 / 0
[1 == 1.0, 1u < 2, 'a' < 'b', b'a' <= b'a', false < true, null == null, [1] != [1, 2], 0.0 / 0.0 == 0.0 / 0.0]
[{'a': [1]} == {'a': [1.0]}, {1: 1} == {1u: 1}, {'a': 1} == {'b': 1}, dyn(1) == 'a', dyn([]) == {}]
dyn(null) < null
[1 / 0 == 1 || true, true || 1 / 0 == 1, 1 / 0 == 1 && false]
1 / 0 == 1 || false
dyn(1) && true
dyn(1) ? 1 : 2
['a' + 'b', b'a' + b'b', [1] + [2], size('año'), 'año'.size(), size(b'ab'), size([1]), {'a': 1}.size()]
[[1, 2][1], [1, 2][1u], [1, 2][1.0], {1: 'a'}[1.0], {true: 'a'}[true], 2 in [1, 2], 'a' in {'a': 1}]
[1][1]
[1][-1]
[1][0.5]
{'a': 1}.b
{'a': 1, 'a': 2}
{[1]: 2}
has(dyn([1]).a)
has(dyn('a').a)
[has({'a': null}.a), has({'a': 1}.b), has({'a': {'b': 1}}.?a.b), has({'a': 1}.?b.c)]
[[0, 1].exists(n, 1 / n == 1), [0, 2].all(n, 2 / n == 2), [].all(n, false), [1, 2].exists_one(n, n > 1)]
[0, 1].all(n, 1 / n == 1)
[0, 1].exists_one(n, 1 / n == 1)
[1, 0].map(n, 1 / n)
[[1, 2, 3].map(n, n > 1, n * 2), [1, 2].filter(n, n > 1), {'a': 1}.map(key, key), [1].map(n, [2].map(n, n) + [n])]
[1, 2].map(n, n > 1 ? [n] + [1] : [])
[{'a': 1}.?a.value(), {'a': 1}.?b.orValue(2), [1][?3].hasValue(), {'a': {}}.?a.b.or(optional.of(3)).value()]
[?optional.none(), ?optional.of(1), {?'a': optional.none(), ?'b': optional.of(1)}]
[optional.of(1).optMap(n, n + 1).value(), optional.none().optFlatMap(n, optional.of(n)).hasValue()]
[0, 0.0, '', b'', [], {}, null, false, duration('0s'), timestamp(0), 1, 'a'].map(x, optional.ofNonZeroValue(x).hasValue())
optional.none().value()
[type(1) == int, type(1u) == uint, type('') == string, type(null) == null_type, type(int) == type, type([]) == list]
[type(duration('1s')) == google.protobuf.Duration, type(timestamp(0)) == google.protobuf.Timestamp]
[int('12'), int(1.9), uint(1), double('1.5'), string(1.5), string(b'a'), bytes('a'), bool('true'), string(true)]
int('a')
[string(timestamp('2026-01-02T03:04:05Z') + duration('1h')), string(duration('1h') - duration('1m'))]
[timestamp('2026-01-02T03:04:05Z').getHours(), timestamp(5) - timestamp(2) == duration('3s'), timestamp(1) < timestamp(2)]
string(duration('1h') + timestamp(0))
string(-duration('1h'))
timestamp(0) + timestamp(0)
['a,b'.split(','), 'a,b,c'.split(',', 2), ['a', 'b'].join('-'), 'aba'.replace('a', 'c', 1), 'abc'.indexOf('c'), strings.quote('a')]
['%s %d %s'.format([{'a': [1]}, 2, int]), ' a '.trim().upperAscii(), 'abc'.charAt(1), 'abc'.contains('b'), 'abc'.endsWith('c')]
[base64.encode(b'a'), base64.decode('YQ=='), math.ceil(1.5), math.abs(-1), math.sqrt(4), math.sign(-2.0)]
[math.greatest(1, 2.5), math.least([3, 2u]), math.greatest(1), math.least(1, 1.0, 3)]
math.greatest(dyn([]))
math.greatest(dyn('a'), 1)
"#;

fn to_json(value: &cel::Value) -> serde_json::Value {
    match value {
        cel::Value::Null => ().into(),
        cel::Value::Bool(flag) => (*flag).into(),
        cel::Value::Int(number) => (*number).into(),
        cel::Value::UInt(number) => (*number).into(),
        cel::Value::Float(number) => (*number).into(),
        cel::Value::String(text) => text.as_str().into(),
        cel::Value::Bytes(bytes) => crate::encoding::base64::encode(bytes).into(),
        cel::Value::List(items) => items.iter().map(to_json).collect(),
        cel::Value::Map(map) => {
            map.map.iter().map(|(key, value)| (key.to_string(), to_json(value))).collect()
        }
        other => panic!("{other:?} has no JSON form here"),
    }
}

#[test]
fn standard_expressions_give_what_the_library_gives() {
    let mut env = Env::stdlib().with_optional_support(true);
    env.add_extension(extensions::strings).unwrap();
    env.add_extension(extensions::math).unwrap();
    env.add_extension(extensions::encoders).unwrap();
    let env = Arc::new(env);
    let mut differences = Vec::new();
    for line in EXPRESSIONS.trim().lines() {
        let text = format!("[{line}]");
        let expected = env.compile(&text).unwrap().execute(&Context::with_env(Arc::clone(&env)));
        let actual = compute(&text, "{}").map(|json| serde_json::from_str(&json).unwrap());
        if actual.as_ref().ok() != expected.as_ref().map(to_json).ok().as_ref() {
            differences.push(format!("{line}: {actual:?}, expected {expected:?}"));
        }
    }
    assert!(differences.is_empty(), "{differences:#?}");
}
