//! Encryption of personal values. The format is stored by users, and is described in `docs/tables.md`.
//!
//! Each value has a key of its own, derived from a random salt: with one key, random nonces would be safe for
//! only 2^32 values, which a busy topic sends in a day.

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use aws_lc_rs::{hmac, rand};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;

use crate::message::{Cause, Cell, Fault, Message};

const VERSION: &str = "pw1";
const SALT_LEN: usize = 16;
/// The one attribute of an encrypted record, which holds all of its real ones.
const ATTRIBUTES_KEY: &str = "encrypted";

#[derive(Debug, thiserror::Error, PartialEq, Eq)]
pub(crate) enum SealError {
    #[error("a key is the base64 of 32 bytes, as from `openssl rand -base64 32`")]
    BadKey,
    #[error("it was encrypted with key {0}, which was not given; list earlier keys in old_encryption_keys")]
    UnknownKey(String),
    #[error("an encrypted value is damaged")]
    Damaged,
}

/// The first key encrypts. All of them decrypt.
#[derive(Default)]
pub(crate) struct Keyring {
    keys: Vec<(String, hmac::Key)>,
}

impl std::fmt::Debug for Keyring {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list().entries(self.keys.iter().map(|(id, _)| id)).finish()
    }
}

impl Keyring {
    pub(crate) fn add(&mut self, base64: &str) -> Result<(), SealError> {
        let bytes = crate::encoding::base64::decode(base64.as_bytes()).ok().filter(|bytes| bytes.len() == 32);
        self.add_bytes(&bytes.ok_or(SealError::BadKey)?);
        Ok(())
    }

    /// A key that nobody has, for showing what a route would do where its real key is not at hand.
    pub(crate) fn add_throwaway(&mut self) {
        self.add_bytes(crate::message::unique_id().as_bytes());
    }

    fn add_bytes(&mut self, bytes: &[u8]) {
        let key = hmac::Key::new(hmac::HMAC_SHA256, bytes);
        let id = hmac::sign(&key, b"key id").as_ref()[..4].iter().map(|byte| format!("{byte:02x}")).collect();
        self.keys.push((id, key));
    }

    pub(crate) fn merged<'a>(rings: impl Iterator<Item = &'a Self>) -> Self {
        Self { keys: rings.flat_map(|ring| ring.keys.clone()).collect() }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.keys.is_empty()
    }

    /// The value's JSON, encrypted.
    pub(crate) fn seal(&self, cell: &Cell) -> Result<String, Cause> {
        let failed = || Cause::new("a personal value could not be encrypted");
        let (id, key) = self.keys.first().ok_or_else(failed)?;
        let mut random = [0; SALT_LEN + NONCE_LEN];
        let mut sealed = Vec::new();
        rand::fill(&mut random).map_err(|_| failed())?;
        cell.append_json(&mut sealed);
        let header = format!("{VERSION}.{id}.");
        let (cipher, nonce) = cipher(key, &random).ok_or_else(failed)?;
        cipher.seal_in_place_append_tag(nonce, Aad::from(&header), &mut sealed).map_err(|_| failed())?;
        Ok(header + &URL_SAFE_NO_PAD.encode([&random[..], &sealed].concat()))
    }

    /// The JSON that was encrypted.
    pub(crate) fn open(&self, token: &str) -> Result<String, SealError> {
        let (header, body) = token.split_at(token.rfind('.').ok_or(SealError::Damaged)? + 1);
        let id = header.strip_prefix(VERSION).ok_or(SealError::Damaged)?.trim_matches('.');
        let (_, key) = self
            .keys
            .iter()
            .find(|(known, _)| known == id)
            .ok_or_else(|| SealError::UnknownKey(id.into()))?;
        let open = || {
            let mut bytes = URL_SAFE_NO_PAD.decode(body).ok()?;
            let (random, sealed) = bytes.split_at_mut_checked(SALT_LEN + NONCE_LEN)?;
            let (cipher, nonce) = cipher(key, random)?;
            String::from_utf8(cipher.open_in_place(nonce, Aad::from(header), sealed).ok()?.to_vec()).ok()
        };
        open().ok_or(SealError::Damaged)
    }

    /// What a quarantine gets in place of a message: its data, attributes, ordering key and reason, encrypted.
    pub(crate) fn seal_record(&self, message: &Message, fault: &mut Fault) -> Result<Message, Cause> {
        let attributes = self.seal(&Cell::Json(serde_json::json!(message.attributes).to_string()))?;
        fault.reason = self.seal(&Cell::Text(fault.reason.clone()))?;
        fault.encrypted = true;
        Ok(Message {
            data: self.seal(&Cell::Bytes(message.data.to_vec()))?.into(),
            attributes: [(ATTRIBUTES_KEY.into(), attributes)].into(),
            ordering_key: message.ordering_key.clone().map(|key| self.seal(&Cell::Text(key))).transpose()?,
            ..message.without_content()
        })
    }

    /// Undoes [`Self::seal_record`].
    pub(crate) fn open_record(&self, message: &mut Message, fault: &mut Fault) -> Result<(), SealError> {
        let text =
            |token: &str| serde_json::from_str::<String>(&self.open(token)?).map_err(|_| SealError::Damaged);
        let data = text(str::from_utf8(&message.data).map_err(|_| SealError::Damaged)?)?;
        let attributes = self.open(message.attributes.get(ATTRIBUTES_KEY).ok_or(SealError::Damaged)?)?;
        message.data =
            crate::encoding::base64::decode(data.as_bytes()).map_err(|_| SealError::Damaged)?.into();
        message.attributes = serde_json::from_str(&attributes).map_err(|_| SealError::Damaged)?;
        message.ordering_key = message.ordering_key.as_deref().map(text).transpose()?;
        fault.reason = text(&fault.reason)?;
        fault.encrypted = false;
        Ok(())
    }
}

fn cipher(key: &hmac::Key, random: &[u8]) -> Option<(LessSafeKey, Nonce)> {
    let (salt, nonce) = random.split_at(SALT_LEN);
    let own_key = UnboundKey::new(&AES_256_GCM, hmac::sign(key, salt).as_ref()).ok()?;
    Some((LessSafeKey::new(own_key), Nonce::try_assume_unique_for_key(nonce).ok()?))
}
