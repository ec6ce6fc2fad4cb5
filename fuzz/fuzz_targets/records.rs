//! Shared records that are damaged inside, but still end in a valid trailer.
#![no_main]

use serde_json::json;
use tidegate::testing::Proxy;
use tidegate_fuzz::exercise;

const TRAILER_BYTES: usize = 8;

/// Which record, where in it, what to write there, and whether to cut it off after that.
type Damage<'a> = (u8, u16, &'a [u8], bool);

libfuzzer_sys::fuzz_target!(|input: (bool, bool, Vec<Damage>)| {
    let (step, queue, damages) = input;
    let mut config = json!({
        "client": {"rate": 10, "windows": ["100/h"], "max_in_flight": 5},
        "ceiling": {"rate": 4},
        "adapt": {"policy": if step { "step" } else { "auto" }},
    });
    if queue {
        config["queue"] = json!({});
    }
    let proxy = Proxy::new(2, config);
    exercise(&proxy);
    proxy.run(0.7);
    {
        let mut data = proxy.host.data.borrow_mut();
        let mut records: Vec<_> = data.iter_mut().collect();
        records.sort_by_key(|(key, _)| *key);
        for (index, offset, bytes, cut) in damages {
            let index = usize::from(index) % records.len();
            let (_, (value, _)) = &mut records[index];
            let body = value.len() - TRAILER_BYTES;
            let start = usize::from(offset) % (body + 1);
            let end = if cut { body } else { body.min(start + bytes.len()) };
            value.splice(start..end, bytes.iter().copied());
        }
    }
    // A new lease holder reads the records that the old one kept in memory.
    proxy.start_service();
    exercise(&proxy);
    exercise(&proxy);
});
