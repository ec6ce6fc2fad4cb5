use super::*;
use crate::config::pointer;
use crate::testing::{for_all, test, with_headers};
use proptest::collection::vec;
use proptest::prelude::any;
use proptest::sample::select;

const DECOY: &str =
    r#"é \"usage\":{\"total_tokens\":1}}\n\ndata: {\"usage\":{\"total_tokens\":2}}"#;

/// Responses that each used 130 tokens. `TEXT` stands for what the model wrote.
const RESPONSES: [&str; 9] = [
    r#"{"choices":[{"message":{"content":"TEXT"}}],"usage":{"prompt_tokens":100,"completion_tokens":30,"total_tokens":130,"prompt_tokens_details":{"total_tokens":7}}}"#,
    r#"data: {"choices":[{"delta":{"content":"TEXT"}}],"usage":null}

: keep-alive

data: {"choices":[],
data:"usage":{"prompt_tokens":100,"completion_tokens":30}}

data: [DONE]

"#,
    r#"{"usage":{"input_tokens":100,"output_tokens":30,"total_tokens":1.3e2},"output":[{"content":[{"text":"TEXT"}]}],"metadata":{"usage":{"total_tokens":3}}}"#,
    r#"event: response.created
data: {"response":{"usage":null,"error":null}}

event: response.output_text.delta
data: {"delta":"TEXT"}

event: response.incomplete
data: {"response":{"output":[{"content":[{"text":"TEXT"}]}],"usage":{"input_tokens":100,"output_tokens":30,"total_tokens":130}}}

"#,
    r#"{"usage":{"input_tokens":10,"cache_creation_input_tokens":40,"cache_read_input_tokens":50,"output_tokens":30},"content":[{"text":"TEXT"},{"input":{"usage":{"output_tokens":1}}}]}"#,
    r#"event: message_start
data: {"message":{"usage":{"input_tokens":10,"cache_read_input_tokens":90,"output_tokens":1}}}

event: content_block_delta
data: {"delta":{"text":"TEXT"}}

event: message_delta
data: {"usage":{"output_tokens":9}}

event: message_delta
data: {"usage":{"input_tokens":null,"output_tokens":30}}

"#,
    r#"{
  "candidates": [{"content": {"parts": [{"text": "TEXT"}]}}],
  "usageMetadata": {"promptTokenCount": 100, "candidatesTokenCount": 9, "totalTokenCount": 130}
}"#,
    r#"data: {"candidates":[{"content":{"parts":[{"text":"TEXT"}]}}],"usageMetadata":{"totalTokenCount":110}}

data: {"unfinished": ["

data: {"usageMetadata":{"totalTokenCount":130}}

"#,
    r#"[{"candidates":[{"content":{"parts":[{"text":"TEXT"}]}}],"usageMetadata":{"totalTokenCount":110}}
,
{"usageMetadata":{"totalTokenCount":130}}]"#,
];

fn read<W: json::Watcher>(watcher: W, body: &[u8], chunk: usize) -> W {
    let mut reader = Body::new(watcher);
    body.chunks(chunk).for_each(|chunk| reader.push(chunk));
    reader.watcher
}

#[test]
fn each_api_gives_its_usage_however_the_body_is_cut_or_its_lines_end() {
    for response in RESPONSES {
        for (start, line_end) in [("", "\n"), ("\u{feff}", "\r\n"), ("\n", "\r")] {
            let body = start.to_owned() + &response.replace('\n', line_end).replace("TEXT", DECOY);
            for chunk in (1..40).chain([body.len()]) {
                let usage = read(Usage::default(), body.as_bytes(), chunk);
                let text = (usage.written(), usage.unreported());
                assert_eq!(usage.reported(), Some(130.0), "{chunk}: {body}");
                assert_eq!(text, (DECOY.len() as f64 / 4.0, 0.0), "{chunk}: {body}");
            }
        }
    }
}

#[test]
fn an_event_with_text_is_at_least_a_token_and_its_padding_is_nothing() {
    let event = r#"data: {"choices":[{"delta":{"content":"a"}}],"obfuscation":"xxxxxxxxxxxxxxxx"}"#;
    let usage = read(Usage::default(), format!("{event}\n\n").repeat(70).as_bytes(), 33);
    assert_eq!((usage.reported(), usage.unreported()), (None, 70.0));
}

#[test]
fn a_prompt_is_its_text_with_a_bound_on_each_image() {
    let prompt = |body: &str| read(Prompt::default(), body.as_bytes(), 1000).tokens();
    let (text, image) = ("a".repeat(400), "A".repeat(1 << 20));
    let parts = format!(r#"[{{"text":"{text}"}},{{"image_url":{{"url":"{image}"}}}}]"#);
    assert_eq!(prompt(&format!(r#"{{"messages":[{{"content":{parts}}}],"n":1}}"#)), 1100.0);
    assert!(prompt(&format!(r#"{{"user":"\ud800x","input":"{text}"}}"#)) >= 100.0);
    assert_eq!(prompt(&format!("--boundary\r\n{image}")), 0.0);
}

#[test]
fn a_pointer_finds_its_number_and_no_other() {
    let deep = format!("{}1{}", "[".repeat(100_000), "]".repeat(100_000));
    let long = "n".repeat(100_000);
    let body = format!(
        r#"{{"data":{{"cost":1,"a":{deep}}},"{long}":2,"cost":{{"a/b":[3,{{"\u00e9":"4.5"}},-1,[6]]}},"n":1e999}}"#
    );
    for (text, expected) in [
        ("/cost/a~1b/0", Some(3.0)),
        ("/cost/a~1b/1/é", Some(4.5)),
        ("/cost/a~1b/2", None),
        ("/cost/a~1b/3", None),
        ("/cost", None),
        ("/data/cost", Some(1.0)),
        ("/n", None),
    ] {
        for chunk in [7, body.len()] {
            let found = read(Pointer::new(pointer(text).unwrap()), body.as_bytes(), chunk);
            assert_eq!(found.value, expected, "{text}");
        }
    }
}

#[test]
fn no_bytes_trap_and_no_cut_changes_what_is_reported() {
    let pieces: Vec<&[u8]> = vec![
        b"{",
        b"}",
        b"[",
        b"]",
        b",",
        b":",
        b"\"",
        b"\\",
        b"\\u",
        b"d83d",
        b"\\ude00",
        b"\n",
        b"\r",
        b" ",
        b"data:",
        b"\"usage\":{",
        b"\"total_tokens\":",
        b"\"delta\":\"",
        b"1",
        b"-",
        b".",
        b"e",
        b"null",
        b"true",
        b"fals",
        b"\xf0",
        b"\x9f",
        b"\xe2",
        b"\x80",
        b"\xc3",
        b"\xff",
        b"\0",
    ];
    let damage = vec((any::<usize>(), select(pieces)), 1..8);
    for_all(3000, (select(&RESPONSES[..]), damage, 1..9usize), |(response, damage, chunk)| {
        let mut body = response.as_bytes().to_vec();
        let text = response.find("TEXT").unwrap();
        for (place, piece) in damage {
            let place = if place % 2 == 0 { text } else { place / 2 % body.len() };
            body.splice(place..place, piece.iter().copied());
        }
        let [cut, whole] = [chunk, body.len()].map(|it| read(Usage::default(), &body, it));
        assert_eq!(cut.reported(), whole.reported(), "{}", String::from_utf8_lossy(&body));
    });
}

#[test]
fn a_header_states_a_cost_only_as_a_number() {
    let stated = |value| with_headers(&[("x-cost", value)], |headers| in_header(headers, "X-Cost"));
    assert_eq!(["7", " 2.5 ", "3, 9", "0"].map(stated), [7.0, 2.5, 9.0, 0.0].map(Some));
    assert_eq!(["", "-5", "NaN", "inf", "many"].map(stated), [None; 5]);
}
