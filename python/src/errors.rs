//! The exceptions.

use std::fmt::Display;

use pyo3::{PyTypeInfo, create_exception, exceptions::PyException, prelude::*};

create_exception!(kvtransfer, Error, PyException, "The base of kvtransfer's exceptions.");
create_exception!(kvtransfer, TransportError, Error, "A transport cannot start, or reach a peer.");
create_exception!(kvtransfer, RegisterError, Error, "Memory was not registered.");
create_exception!(kvtransfer, PlanError, Error, "A fault plan cannot be used.");
create_exception!(
    kvtransfer,
    TransferError,
    Error,
    "No blocks came of a read. `outcome` says why."
);

/// For `map_err`: the exception `E`, with the cause's message.
pub(crate) fn raise<E: PyTypeInfo>(cause: impl Display) -> PyErr {
    PyErr::new::<E, _>(cause.to_string())
}
