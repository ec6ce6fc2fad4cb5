//! A stand-in for a language model, which speaks the APIs of OpenAI, Anthropic and Gemini.
//!
//! It writes as many tokens as a request allows, one in each event, and counts what it really made.

use crate::{Body, Server, whole};
use anyhow::{Context, Result, bail};
use futures_util::{StreamExt, stream};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Request, Response, StatusCode};
use serde_json::{Value, json};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// A request header: the milliseconds between a stream's tokens.
pub const TOKEN_MS: &str = "x-lab-token-ms";
/// What every prompt counts as.
pub const PROMPT_TOKENS: u64 = 25;

const WORDS: [&str; 8] = [" the", " tide", ",", " harbour", " é", " \"usage\"", " of", "."];

pub struct Llm {
    server: Server,
    used: Arc<AtomicU64>,
}

impl Llm {
    pub fn start() -> Result<Self> {
        let used = Arc::new(AtomicU64::new(0));
        let counter = used.clone();
        let answer = move |request| answer(counter.clone(), request);
        Ok(Self { server: Server::start(Server::ANY_LOOPBACK_PORT, answer)?, used })
    }

    pub fn address(&self) -> SocketAddr {
        self.server.address()
    }

    /// The tokens of every prompt, and those written so far.
    pub fn used(&self) -> u64 {
        self.used.load(Relaxed)
    }
}

#[derive(Clone, Copy)]
pub enum Api {
    Chat { include_usage: bool },
    Responses,
    Anthropic,
    Gemini,
}

fn event(data: Value) -> String {
    let name = data["type"].as_str().map(|name| format!("event: {name}\n"));
    format!("{}data: {data}\n\n", name.unwrap_or_default())
}

impl Api {
    fn usage(self, written: u64) -> Value {
        let total = PROMPT_TOKENS + written;
        match self {
            Self::Chat { .. } => {
                json!({"prompt_tokens": PROMPT_TOKENS, "completion_tokens": written, "total_tokens": total})
            }
            Self::Responses => {
                json!({"input_tokens": PROMPT_TOKENS, "output_tokens": written, "total_tokens": total})
            }
            Self::Anthropic => {
                json!({"input_tokens": 5, "cache_read_input_tokens": PROMPT_TOKENS - 5, "output_tokens": written})
            }
            Self::Gemini => {
                json!({"promptTokenCount": PROMPT_TOKENS, "candidatesTokenCount": written, "totalTokenCount": total})
            }
        }
    }

    fn document(self, text: &str, written: u64) -> Value {
        let usage = self.usage(written);
        match self {
            Self::Chat { .. } => json!({
                "object": "chat.completion", "usage": usage,
                "choices": [{"index": 0, "message": {"role": "assistant", "content": text}}],
            }),
            Self::Responses => json!({
                "object": "response", "usage": usage,
                "output": [{"type": "message", "content": [{"type": "output_text", "text": text}]}],
            }),
            Self::Anthropic => json!({
                "type": "message", "role": "assistant", "usage": usage,
                "content": [{"type": "text", "text": text}],
            }),
            Self::Gemini => json!({
                "candidates": [{"content": {"parts": [{"text": text}]}}], "usageMetadata": usage,
            }),
        }
    }

    fn whole(self, written: u64) -> Value {
        self.document(&String::from_iter(WORDS.into_iter().cycle().take(written as usize)), written)
    }

    /// What a stream sends before its first token.
    fn opening(self) -> String {
        match self {
            Self::Chat { .. } | Self::Gemini => String::new(),
            Self::Responses => {
                event(json!({"type": "response.created", "response": {"usage": null}}))
            }
            Self::Anthropic => {
                let message = json!({"role": "assistant", "content": [], "usage": self.usage(1)});
                let block = json!({"type": "text", "text": ""});
                event(json!({"type": "message_start", "message": message}))
                    + &event(
                        json!({"type": "content_block_start", "index": 0, "content_block": block}),
                    )
            }
        }
    }

    /// The event of the token with this index.
    pub fn token(self, index: u64) -> String {
        let word = WORDS[index as usize % WORDS.len()];
        match self {
            // The benchmark's, so it has every field that OpenAI sends, and is quick to make.
            Self::Chat { .. } => format!(
                concat!(
                    r#"data: {{"id":"chatcmpl-0123456789abcdefghijklmnopqrs","object":"chat.completion.chunk","#,
                    r#""created":1790000000,"model":"lab-2027-01-01","service_tier":"default","#,
                    r#""system_fingerprint":"fp_0123456789","choices":[{{"index":0,"delta":{{"content":{:?}}},"#,
                    r#""logprobs":null,"finish_reason":null}}],"usage":null,"obfuscation":"{}"}}"#,
                    "\n\n"
                ),
                word,
                "x".repeat(12 - word.len())
            ),
            Self::Responses => event(json!({"type": "response.output_text.delta", "delta": word})),
            Self::Anthropic => event(json!({
                "type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": word},
            })),
            Self::Gemini => event(self.document(word, index + 1)),
        }
    }

    /// What a stream sends after its last token.
    pub fn closing(self, written: u64) -> String {
        match self {
            Self::Chat { include_usage } => {
                let usage = include_usage
                    .then(|| event(json!({"choices": [], "usage": self.usage(written)})));
                usage.unwrap_or_default() + "data: [DONE]\n\n"
            }
            Self::Responses => {
                event(json!({"type": "response.completed", "response": self.whole(written)}))
            }
            Self::Anthropic => {
                let (delta, usage) =
                    (json!({"stop_reason": "max_tokens"}), json!({"output_tokens": written}));
                event(json!({"type": "content_block_stop", "index": 0}))
                    + &event(json!({"type": "message_delta", "delta": delta, "usage": usage}))
                    + &event(json!({"type": "message_stop"}))
            }
            Self::Gemini => String::new(),
        }
    }
}

async fn answer(used: Arc<AtomicU64>, request: Request<Incoming>) -> Result<Response<Body>> {
    let (head, body) = request.into_parts();
    let asked: Value = serde_json::from_slice(&body.collect().await?.to_bytes())?;
    let path = head.uri.path();
    let api = match path {
        "/v1/chat/completions" => {
            Api::Chat { include_usage: asked["stream_options"]["include_usage"] == true }
        }
        "/v1/responses" => Api::Responses,
        "/v1/messages" => Api::Anthropic,
        _ if path.starts_with("/v1beta/models/") => Api::Gemini,
        _ => bail!("no API at {path}"),
    };
    let places = ["/max_tokens", "/max_output_tokens", "/generationConfig/maxOutputTokens"];
    let written = places.iter().find_map(|it| asked.pointer(it)?.as_u64()).context("no length")?;
    let pace = head.headers.get(TOKEN_MS).and_then(|value| value.to_str().ok()?.parse().ok());
    used.fetch_add(PROMPT_TOKENS, Relaxed);

    let (mut response, media);
    if asked["stream"] == true || path.ends_with(":streamGenerateContent") {
        let tokens = stream::iter(0..written).then(move |index| {
            let used = used.clone();
            async move {
                if let Some(pace) = pace {
                    tokio::time::sleep(Duration::from_millis(pace)).await;
                }
                used.fetch_add(1, Relaxed);
                api.token(index)
            }
        });
        let events =
            stream::iter([api.opening()]).chain(tokens).chain(stream::iter([api.closing(written)]));
        let frames = events.map(|event| Ok(Frame::data(event.into())));
        (response, media) =
            (Response::new(StreamBody::new(frames).boxed_unsync()), "text/event-stream");
    } else {
        used.fetch_add(written, Relaxed);
        (response, media) =
            (whole(StatusCode::OK, api.whole(written).to_string()), "application/json");
    }
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(media));
    Ok(response)
}
