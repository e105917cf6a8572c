//! What an error from PostgreSQL means for the rows of a write.

use std::error::Error as _;

use tokio_postgres::Error;
use tokio_postgres::error::DbError;

use crate::message::Cause;
use crate::sink::Outcome;

/// The server's functions that report a limit of the database with a state that a row can cause too. Unlike a
/// message, a function's name does not depend on `lc_messages`.
const DATABASE_LIMIT_ROUTINES: [&str; 4] = [
    // Wraparound.
    "GetNewTransactionId",
    "GetNewMultiXactId",
    // A table of the maximum size.
    "mdextend",
    "ExtendBufferedRelShared",
];
/// A missing partition, and a row-level security policy.
const ROW_DEPENDENT_ROUTINES: [&str; 2] = ["ExecFindPartition", "ExecWithCheckOptions"];
/// Where PL/pgSQL's `RAISE` is reported from, whatever `ERRCODE` it gives.
const RAISE_ROUTINE: &str = "exec_stmt_raise";

/// The fields of a server's error that decide its outcome.
#[derive(Default)]
struct ServerError<'a> {
    state: &'a str,
    message: &'a str,
    routine: &'a str,
    /// Whether it comes from a function, such as a trigger, whose statements can be made of the row's values.
    is_from_function: bool,
    constraint: Option<&'a str>,
    column: Option<&'a str>,
}

impl<'a> From<&'a DbError> for ServerError<'a> {
    fn from(error: &'a DbError) -> Self {
        Self {
            state: error.code().code(),
            message: error.message(),
            routine: error.routine().unwrap_or_default(),
            is_from_function: error.where_().is_some(),
            constraint: error.constraint(),
            column: error.column(),
        }
    }
}

impl ServerError<'_> {
    /// For a message that cannot quote a row.
    fn to_plain_cause(&self) -> Cause {
        Cause::new(format!("{} (SQLSTATE {})", self.message, self.state))
    }

    /// Messages about data, and those of triggers, can quote the row, so they are not logged.
    fn to_detailed_cause(&self, summary: &str) -> Cause {
        let subject = match (self.constraint, self.column) {
            (Some(constraint), _) => format!(" on constraint {constraint:?}"),
            (None, Some(column)) => format!(" on column {column:?}"),
            (None, None) => String::new(),
        };
        Cause::new(format!("{summary} (SQLSTATE {}){subject}", self.state)).with_detail(self.message)
    }

    fn classify(&self) -> Outcome {
        let is_raised = self.routine == RAISE_ROUTINE;
        let is_row_dependent = self.is_from_function || ROW_DEPENDENT_ROUTINES.contains(&self.routine);
        let to_cause = || match (is_raised, self.is_from_function) {
            (true, _) => self.to_detailed_cause("a trigger raised an exception"),
            (false, true) => self.to_detailed_cause("a statement in a trigger or function failed"),
            (false, false) => self.to_plain_cause(),
        };
        match self.state.get(..2).unwrap_or_default() {
            // 2200H is an exhausted sequence.
            _ if self.state == "2200H" || DATABASE_LIMIT_ROUTINES.contains(&self.routine) => {
                Outcome::Blocked(to_cause())
            }
            "53" if self.state == "53300" => Outcome::Retry(to_cause().overload()),
            "08" | "25" | "40" | "53" | "55" | "57" | "58" => Outcome::Retry(to_cause()),
            _ if is_raised => Outcome::Rejected(to_cause()),
            // The database's fault, but perhaps for some rows only. Retries split the batch, and store the others.
            "23" if self.routine == "ExecFindPartition" => Outcome::Retry(to_cause()),
            "0A" | "3F" | "42" if is_row_dependent => Outcome::Retry(to_cause()),
            "0A" | "28" | "3D" | "3F" | "42" => Outcome::Blocked(to_cause()),
            "22" | "23" | "44" | "54" => {
                Outcome::Rejected(self.to_detailed_cause("the row does not fit its table"))
            }
            "P0" => Outcome::Rejected(self.to_detailed_cause("a trigger failed")),
            _ => Outcome::Retry(self.to_detailed_cause("the database failed")),
        }
    }
}

/// For a statement that writes rows.
pub(super) fn classify_write(error: &Error) -> Outcome {
    if let Some(error) = error.as_db_error() {
        return ServerError::from(error).classify();
    }
    let text = error.source().map_or(error.to_string(), |source| format!("{error}: {source}"));
    // The library does not expose the kind of its errors.
    match ["TLS", "invalid configuration"].iter().any(|sign| text.contains(sign)) {
        true => Outcome::Blocked(Cause::new(text)),
        false => Outcome::Retry(Cause::new(text)),
    }
}

/// For connecting, and for any statement that carries no row, which a row therefore cannot have caused.
pub(super) fn classify_setup(error: &Error) -> Outcome {
    match (classify_write(error), error.as_db_error()) {
        (Outcome::Rejected(_), Some(error)) => Outcome::Blocked(ServerError::from(error).to_plain_cause()),
        (outcome, _) => outcome,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn classify(state: &str, routine: &str) -> Outcome {
        ServerError { state, routine, message: "classified", ..ServerError::default() }.classify()
    }

    #[test]
    fn only_a_fault_of_the_row_rejects_it() {
        for (state, routine, expected) in [
            ("22P02", "", "rejected"),
            ("23514", "ExecConstraints", "rejected"),
            ("54000", "index_form_tuple_context", "rejected"),
            ("P0001", RAISE_ROUTINE, "rejected"),
            ("U0001", RAISE_ROUTINE, "rejected"),
            ("23514", "ExecFindPartition", "retry"),
            ("42501", "ExecWithCheckOptions", "retry"),
            ("42501", RAISE_ROUTINE, "rejected"),
            ("54000", "GetNewTransactionId", "blocked"),
            ("2200H", "nextval_internal", "blocked"),
            ("28P01", "", "blocked"),
            ("42501", "", "blocked"),
            ("3D000", "", "blocked"),
            ("40001", RAISE_ROUTINE, "retry"),
            ("40P01", "", "retry"),
            ("57P01", "", "retry"),
            ("25006", "", "retry"),
            ("", "", "retry"),
        ] {
            assert_eq!(classify(state, routine).kind(), expected, "{state} {routine}");
        }
    }

    #[test]
    fn a_statement_that_fails_in_a_trigger_is_retried_and_its_text_is_not_logged() {
        let error = ServerError {
            state: "42P01",
            message: "classified",
            is_from_function: true,
            ..ServerError::default()
        };
        assert!(matches!(error.classify(), Outcome::Retry(cause) if !cause.summary().contains("classified")));
    }

    #[test]
    fn a_message_that_can_quote_the_row_is_not_in_the_summary() {
        for (state, routine) in
            [("22P02", ""), ("P0001", RAISE_ROUTINE), ("42501", RAISE_ROUTINE), ("XX000", "")]
        {
            let cause = classify(state, routine).into_cause();
            assert!(
                !cause.summary().contains("classified") && cause.in_full().contains("classified"),
                "{state}"
            );
        }
    }
}
