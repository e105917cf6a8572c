//! Why a payload does not fit its schema.

use super::{avro_json, protobuf_json, protobuf_wire};

/// `Display` may quote the payload, so it must not be logged.
#[derive(Debug, thiserror::Error)]
pub(crate) enum DecodeError {
    #[error(transparent)]
    Json(#[from] serde_json::Error),
    #[error(transparent)]
    Utf8(#[from] std::string::FromUtf8Error),
    #[error(transparent)]
    Avro(#[from] apache_avro::Error),
    #[error(transparent)]
    AvroJson(#[from] avro_json::ReadError),
    #[error("{0} bytes are left over, so it is probably of another revision")]
    TrailingBytes(usize),
    #[error(transparent)]
    Protobuf(#[from] prost::DecodeError),
    #[error(transparent)]
    ProtobufWire(#[from] protobuf_wire::WireError),
    #[error(transparent)]
    ProtobufJson(#[from] protobuf_json::JsonError),
}
