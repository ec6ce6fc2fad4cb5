use tidegate_lab::hyper::header::{HeaderName, HeaderValue};
use tidegate_lab::{Request, get};

pub const KEY: &str = "x-client-id";

/// A request that can be sent many times. Its methods panic on what HTTP forbids.
#[derive(Clone, Debug)]
pub struct Call(Request);

/// `GET /` with no key.
pub fn nobody() -> Call {
    Call(get("/", &[]))
}

pub fn by(client: impl AsRef<[u8]>) -> Call {
    nobody().with(KEY, client)
}

impl Call {
    pub fn to(mut self, path: &str) -> Self {
        *self.0.uri_mut() = path.parse().unwrap();
        self
    }

    pub fn method(mut self, method: &str) -> Self {
        *self.0.method_mut() = method.parse().unwrap();
        self
    }

    /// Adds a header, even one that is already there.
    pub fn with(mut self, name: &str, value: impl AsRef<[u8]>) -> Self {
        let name: HeaderName = name.parse().unwrap();
        self.0.headers_mut().append(name, HeaderValue::from_bytes(value.as_ref()).unwrap());
        self
    }

    pub fn carrying(mut self, body: &'static str) -> Self {
        *self.0.body_mut() = body.into();
        self
    }

    pub fn request(&self) -> Request {
        self.0.clone()
    }
}
