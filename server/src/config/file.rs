//! Reads the TOML file, however it was saved, and says where it is wrong.

use std::path::Path;

use encoding_rs::{Encoding, UTF_8};

use super::{Config, ConfigError};

impl Config {
    pub fn from_file(path: &Path) -> Result<Self, ConfigError> {
        Self::from_toml(&read_text(path)?, &path.display().to_string())
    }

    /// `name` stands for the text in errors.
    pub fn from_toml(text: &str, name: &str) -> Result<Self, ConfigError> {
        let mut config: Self = toml::from_str(text)
            .map_err(|error| locate(name, text, error.span().map(|span| span.start), error.message()))?;
        let rules =
            std::mem::take(&mut config.streams).into_rules(config.packing.after, config.archive.after);
        config.rules = rules.map_err(|(at, cause)| locate(name, text, Some(at), &cause))?;
        for table in std::mem::take(&mut config.quota_tables) {
            let at = Some(table.span().start);
            config
                .quotas
                .push(table.into_inner().into_quota().map_err(|cause| locate(name, text, at, cause))?);
        }
        if config.database_url.is_some() && config.data_dir.is_some() {
            return Err(ConfigError(format!("{name} sets both database_url and data_dir; keep one")));
        }
        Ok(config)
    }

    /// The keys that were set, and those in the key file: one a line, with `#` beginning a comment line.
    pub fn api_keys(&self) -> Result<Vec<String>, ConfigError> {
        let mut keys: Vec<_> = self.api_key.iter().map(|key| key.0.trim().to_owned()).collect();
        if let Some(path) = &self.api_key_file {
            let text = read_text(path)?;
            let lines = text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
            keys.extend(lines.map(str::to_owned));
            if keys.len() == self.api_key.len() {
                return Err(ConfigError(format!("{} holds no API key", path.display())));
            }
        }
        match keys.iter().all(|key| key.bytes().all(|byte| byte.is_ascii_graphic())) {
            true => Ok(keys),
            false => Err(ConfigError(
                "an API key must be printable ASCII without spaces, to fit in a header".into(),
            )),
        }
    }
}

fn read_text(path: &Path) -> Result<String, ConfigError> {
    let failed =
        |cause: &dyn std::fmt::Display| ConfigError(format!("cannot read {}: {cause}", path.display()));
    decode(&std::fs::read(path).map_err(|error| failed(&error))?).map_err(|cause| failed(&cause))
}

/// UTF-8, or the UTF-16 with a byte order mark that Windows tools write.
pub(super) fn decode(bytes: &[u8]) -> Result<String, String> {
    let encoding = Encoding::for_bom(bytes).map_or(UTF_8, |(encoding, _)| encoding);
    // An odd last byte of UTF-16 is ignored. `echo >> file` leaves one.
    let bytes = if encoding == UTF_8 { bytes } else { bytes.as_chunks::<2>().0.as_flattened() };
    let Some(text) = encoding.decode_without_bom_handling_and_without_replacement(bytes) else {
        if encoding != UTF_8 {
            return Err("it is not valid UTF-16".to_owned());
        }
        let line = bytes[..Encoding::utf8_valid_up_to(bytes)].split(|byte| *byte == b'\n').count();
        return Err(format!("line {line} is not UTF-8; save the file as UTF-8"));
    };
    Ok(text.trim_start_matches('\u{FEFF}').replace("\r\n", "\n").replace('\r', "\n"))
}

/// Shows the line's key but not the line, which could hold a secret. The cause names any value that is not.
fn locate(name: &str, text: &str, at: Option<usize>, cause: &str) -> ConfigError {
    let cause = cause.trim().replace('\n', " ");
    let Some(before) = at.and_then(|at| text.get(..at)) else {
        return ConfigError(format!("{name}: {cause}"));
    };
    let number = 1 + before.matches('\n').count();
    let line = before.rsplit('\n').next().unwrap_or_default();
    let is_key = |key: &&str| key.bytes().all(|byte| byte.is_ascii_lowercase() || b"_.".contains(&byte));
    let key = line.split_once('=').map(|(key, _)| key.trim()).filter(is_key);
    ConfigError(format!(
        "{name}, line {number}: {}{cause}",
        key.map(|key| format!("{key}: ")).unwrap_or_default()
    ))
}
