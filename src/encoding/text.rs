//! Text as people write it, and text for the messages that they read.

pub(crate) const BYTE_ORDER_MARK: char = '\u{feff}';

/// The text without the byte order mark that some editors put first.
pub(crate) fn strip_bom(text: &str) -> &str {
    text.trim_start_matches(BYTE_ORDER_MARK)
}

/// Like [`strip_bom`], for bytes that are not yet known to be UTF-8.
pub(crate) fn strip_bom_bytes(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix(BYTE_ORDER_MARK.encode_utf8(&mut [0; 4]).as_bytes()).unwrap_or(bytes)
}

/// Lists the valid choices, and first the one that `given` is probably a typo of.
pub(crate) fn choices<'a>(given: &str, valid: impl Iterator<Item = &'a str> + Clone) -> String {
    const MAX_LISTED: usize = 30;
    let mut list = valid.clone().take(MAX_LISTED).collect::<Vec<_>>().join(", ");
    if valid.clone().nth(MAX_LISTED).is_some() {
        list.push_str(" and more");
    }
    match nearest(given, valid) {
        _ if list.is_empty() => "there are none".into(),
        Some(near) => format!("did you mean \"{near}\"? The choices are {list}"),
        None => format!("the choices are {list}"),
    }
}

pub(crate) fn nearest<'a>(given: &str, valid: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let given: String = given.chars().take(100).flat_map(char::to_lowercase).collect();
    let scored = valid.map(|choice| (strsim::jaro_winkler(&given, choice), choice));
    scored.filter(|(score, _)| *score > 0.85).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, choice)| choice)
}

/// serde's message without the value that it quotes, which may be a secret or a payload.
pub(crate) fn without_values(message: &str) -> String {
    let quoted = message
        .starts_with("invalid ")
        .then(|| message.find(['"', '`']).zip(message.rfind(", expected ")))
        .flatten();
    match quoted {
        Some((start, end)) if start < end => format!("{}{}", message[..start].trim_end(), &message[end..]),
        _ => message.into(),
    }
}
