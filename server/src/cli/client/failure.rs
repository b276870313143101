//! Why a command stopped: what it says, and its exit code.

use std::process::ExitCode;

use tailwater_producer::{Error, ErrorKind, Outcome};

use super::output::warn;

pub type Result<T = (), E = Failure> = std::result::Result<T, E>;

/// Scripts depend on these numbers, which `docs/cli.md` lists.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Exit {
    /// Whoever read the output has had enough, as `head` does.
    OutputClosed = 0,
    Other = 1,
    Usage = 2,
    BadMessage = 3,
    NotFound = 4,
    Conflict = 5,
    OffsetMismatch = 6,
    OffsetGone = 7,
    Denied = 8,
    Unavailable = 9,
    OutcomeUnknown = 10,
    OverQuota = 11,
    Interrupted = 130,
}

#[derive(Debug)]
pub struct Failure {
    pub exit: Exit,
    lines: Vec<String>,
}

impl Failure {
    pub fn new(exit: Exit, message: impl Into<String>) -> Self {
        Self { exit, lines: vec![message.into()] }
    }

    pub fn output_closed() -> Self {
        Self { exit: Exit::OutputClosed, lines: Vec::new() }
    }

    pub fn interrupted() -> Self {
        Self::new(Exit::Interrupted, "interrupted")
    }

    /// Adds a line below the message.
    pub fn and(mut self, line: impl Into<String>) -> Self {
        self.lines.push(line.into());
        self
    }

    /// For a request that changes something, where a lost answer matters more than its cause.
    pub fn of_write(error: Error) -> Self {
        match error.outcome() {
            Outcome::NotStored => error.into(),
            _ => Self::from(error).in_doubt(),
        }
    }

    pub fn in_doubt(self) -> Self {
        Self { exit: Exit::OutcomeUnknown, ..self }.and("the request may have taken effect all the same")
    }

    pub fn report(self) -> ExitCode {
        self.lines.iter().for_each(warn);
        ExitCode::from(self.exit as u8)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let lines = [Some(error.to_string()), advice(&error)].into_iter().flatten().collect();
        Self { exit: exit_for(&error), lines }
    }
}

fn exit_for(error: &Error) -> Exit {
    use ErrorKind::*;
    match (error.kind(), error.code()) {
        (InvalidInput | Unsupported, _) | (_, Some("INVALID_OFFSET" | "INVALID_QUERY")) => Exit::Usage,
        (InvalidMessage, _) | (_, Some("INVALID_JSON")) => Exit::BadMessage,
        (TooLarge, _) if error.status().is_some() => Exit::BadMessage,
        (NotFound, _) => Exit::NotFound,
        (StreamClosed | ContentTypeMismatch | Conflict | IdempotencyConflict | Fenced, _) => Exit::Conflict,
        (OffsetMismatch, _) => Exit::OffsetMismatch,
        (QuotaExceeded, _) => Exit::OverQuota,
        (OffsetGone, _) => Exit::OffsetGone,
        (Unauthorized | Forbidden, _) => Exit::Denied,
        (Connection | Timeout | Unavailable | DeadlineExceeded, _) => Exit::Unavailable,
        _ => Exit::Other,
    }
}

fn advice(error: &Error) -> Option<String> {
    Some(match error.kind() {
        ErrorKind::Connection => "is the server running? --url or TAILWATER_URL gives its address".to_owned(),
        ErrorKind::Unauthorized => "--token or TAILWATER_TOKEN gives the credential".to_owned(),
        ErrorKind::OffsetMismatch => format!("the stream now ends at {}", error.next_offset()?),
        ErrorKind::OffsetGone => format!("the earliest data kept is at {}", error.start_offset()?),
        _ => return None,
    })
}
