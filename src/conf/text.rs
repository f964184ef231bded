//! Turns the bytes of a file, however an editor saved it, into lines of text.

pub(super) fn lines(bytes: &[u8]) -> Vec<String> {
    let converted = from_utf16(bytes);
    let mut rest = converted.as_ref().map_or(bytes, String::as_bytes);
    let mut lines = Vec::new();
    while !rest.is_empty() {
        let end = rest
            .iter()
            .position(|byte| b"\r\n".contains(byte))
            .unwrap_or(rest.len());
        lines.push(decode_line(&rest[..end]));
        let ending = if rest[end..].starts_with(b"\r\n") {
            2
        } else {
            1
        };
        rest = rest.get(end + ending..).unwrap_or_default();
    }
    lines
}

/// Recognises UTF-16 by its byte-order mark, or else by the zero bytes of its ASCII characters.
fn from_utf16(bytes: &[u8]) -> Option<String> {
    let (pairs, _) = bytes.as_chunks::<2>();
    let mostly = |ascii: fn(&[u8; 2]) -> bool| {
        pairs.iter().filter(|pair| ascii(pair)).count() * 2 > pairs.len()
    };
    let unit = match bytes {
        [0xFF, 0xFE, ..] => u16::from_le_bytes,
        [0xFE, 0xFF, ..] => u16::from_be_bytes,
        _ if mostly(|pair| matches!(pair, [1..=255, 0])) => u16::from_le_bytes,
        _ if mostly(|pair| matches!(pair, [0, 1..=255])) => u16::from_be_bytes,
        _ => return None,
    };
    let characters = char::decode_utf16(pairs.iter().copied().map(unit));
    Some(
        characters
            .map(|c| c.unwrap_or(char::REPLACEMENT_CHARACTER))
            .collect(),
    )
}

/// Whatever is not UTF-8 is Latin-1, with the curly quotes of Windows-1252.
fn decode_line(bytes: &[u8]) -> String {
    let mut line = String::new();
    for chunk in bytes.utf8_chunks() {
        line.push_str(chunk.valid());
        line.extend(chunk.invalid().iter().map(|&byte| match byte {
            0x91 => '‘',
            0x92 => '’',
            0x93 => '“',
            0x94 => '”',
            _ => char::from(byte),
        }));
    }
    line.chars().filter_map(plain).collect()
}

/// Makes every kind of blank a space, and drops what an editor does not show.
fn plain(character: char) -> Option<char> {
    match character {
        '\u{FEFF}' | '\u{200B}' | '\u{1A}' => None,
        _ if character.is_whitespace() => Some(' '),
        _ => Some(character),
    }
}
