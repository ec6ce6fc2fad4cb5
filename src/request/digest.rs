//! Keys are secrets: only their keyed digests are stored, shown or sent anywhere.

use siphasher::{sip, sip128};

/// The VM environment variable that keys are digested with.
pub const SECRET_VARIABLE: &str = "TIDEGATE_SECRET";

#[derive(Clone, Copy)]
pub struct Secret(sip::SipHasher13);

impl Secret {
    /// White space around the secret is ignored: files and shells tend to add a newline.
    pub fn new(secret: &[u8]) -> Self {
        let key = sip128::SipHasher24::new().hash(secret.trim_ascii());
        Self(sip::SipHasher13::new_with_key(&key.as_bytes()))
    }

    /// What makes the same digests, and does not reveal the secret's text.
    pub fn key(&self) -> [u64; 2] {
        self.0.keys().into()
    }

    pub fn from_key([first, second]: [u64; 2]) -> Self {
        Self(sip::SipHasher13::new_with_keys(first, second))
    }

    pub fn digest(&self, key: &[u8]) -> Digest {
        Digest(self.0.hash(key.trim_ascii()))
    }

    /// The digest of a key that reads the same as `digest`.
    pub fn veil(&self, digest: Digest) -> Digest {
        self.digest(digest.to_string().as_bytes())
    }
}

/// The digest of a key's text, whatever source it came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Digest(pub u64);

impl Digest {
    /// The client that this key names in the source whose label has this `fingerprint`.
    pub fn client(self, source: u64) -> ClientId {
        self.0 ^ source
    }
}

impl std::fmt::Display for Digest {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

pub type ClientId = u64;

/// A hash of something that is not secret, the same in every proxy and release.
pub fn fingerprint(bytes: impl AsRef<[u8]>) -> u64 {
    sip::SipHasher13::new().hash(bytes.as_ref())
}
