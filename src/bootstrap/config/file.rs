//! The TOML file of settings.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use toml::{Table, Value};

use crate::types::error::{Result, error, require};

const FORMAT_VERSION: &str = "1";
const MAX_BYTES: u64 = 1 << 20;

/// The keys and values in the file, as text.
pub(super) fn read(path: &Path) -> Result<Vec<(String, String)>> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes));
    read.map_err(|cause| error!(InvalidArgument, "cannot be read: {cause}"))?;
    require!(bytes.len() as u64 <= MAX_BYTES, "is larger than the limit of 1 MiB");
    let text = decode(bytes).ok_or_else(|| error!(InvalidArgument, "is not text; save it as UTF-8"))?;
    // The parser's own report quotes the line, which may hold the secret.
    let table: Table = text.parse().map_err(|cause: toml::de::Error| {
        let line =
            1 + text.bytes().take(cause.span().map_or(0, |span| span.start)).filter(|&byte| byte == b'\n').count();
        error!(InvalidArgument, "is not valid TOML: line {line}: {}", cause.message())
    })?;

    let mut settings = Vec::new();
    for (key, value) in table {
        let text = match value {
            Value::String(text) => text,
            Value::Integer(number) => number.to_string(),
            Value::Float(number) => number.to_string(),
            Value::Boolean(switch) => switch.to_string(),
            other => {
                let found = other.type_str();
                return Err(error!(InvalidArgument, "{key} has type {found}; expected top-level `key = value` lines"));
            }
        };
        if key.trim().eq_ignore_ascii_case("version") {
            require!(text.trim() == FORMAT_VERSION, "has version = {text}; expected version = {FORMAT_VERSION}");
        } else {
            settings.push((key, text));
        }
    }
    Ok(settings)
}

/// Windows editors add a byte order mark, and PowerShell's `>` writes UTF-16.
fn decode(bytes: Vec<u8>) -> Option<String> {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let (pairs, odd) = rest.as_chunks();
        String::from_utf16(&pairs.iter().copied().map(unit).collect::<Vec<_>>()).ok().filter(|_| odd.is_empty())
    };
    match bytes.as_slice() {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8(rest.to_vec()).ok(),
    }
}
