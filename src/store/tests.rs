use super::*;
use crate::testing::{MemoryHost, test};

fn double(bytes: &[u8]) -> Option<Vec<u8>> {
    (bytes != b"bad").then(|| bytes.repeat(2))
}

fn exclaim(bytes: &[u8]) -> Option<Vec<u8>> {
    Some([bytes, b"!"].concat())
}

/// One kind, as three releases know it.
const V1: Kind = Kind::new("note");
const V2: Kind = Kind { name: "note", upgrades: &[double] };
const V3: Kind = Kind { name: "note", upgrades: &[double, exclaim] };

struct Notes(Rc<MemoryHost>);

impl Notes {
    fn holding(kind: &'static Kind, text: &str) -> Self {
        let notes = Self(Rc::default());
        notes.append(kind, text);
        notes
    }

    fn store(&self) -> Store {
        Store::new(self.0.clone(), "api")
    }

    fn append(&self, kind: &'static Kind, text: &str) {
        assert!(self.store().update_bytes(&self.store().key(kind, b""), &mut |bytes| {
            bytes.extend(text.as_bytes());
            true
        }));
    }

    fn read(&self, kind: &'static Kind) -> String {
        String::from_utf8(self.store().read_bytes(&self.store().key(kind, b""))).unwrap()
    }
}

#[test]
fn a_record_passes_through_each_upgrade_after_its_own_version() {
    for (written, read, expected) in
        [(&V1, &V2, "abab"), (&V1, &V3, "abab!"), (&V2, &V3, "ab!"), (&V3, &V3, "ab")]
    {
        let notes = Notes::holding(written, "ab");
        assert_eq!(notes.read(read), expected);
        assert_eq!(notes.0.sum(".fault."), 0);
    }
}

#[test]
fn a_read_leaves_the_record_to_the_older_release_and_a_write_upgrades_it_once() {
    let notes = Notes::holding(&V1, "a");
    assert_eq!([notes.read(&V3), notes.read(&V1)], ["aa!", "a"]);
    notes.append(&V3, "b");
    notes.append(&V3, "c");
    assert_eq!(notes.read(&V3), "aa!bc");
}

#[test]
fn an_upgrade_that_loses_a_race_starts_again_from_the_winners_record() {
    let notes = Notes::holding(&V1, "a");
    let rival = Notes(notes.0.clone());
    notes.0.before_set.borrow_mut().push(Box::new(move || rival.append(&V1, "b")));
    notes.append(&V2, "c");
    assert_eq!(notes.read(&V2), "ababc");
}

#[test]
fn after_a_rollback_each_release_keeps_its_own_record() {
    let notes = Notes::holding(&V3, "three");
    notes.append(&V1, "one");
    notes.append(&V2, "two");
    assert_eq!([&V1, &V2, &V3].map(|kind| notes.read(kind)), ["one", "two", "three"]);
    assert!(notes.0.sum("newer_record") > 0);
    assert_eq!(notes.0.sum("corrupt_record"), 0);
}

#[test]
fn a_record_that_an_upgrade_refuses_is_corrupt_but_an_erased_one_is_not() {
    for (text, faults) in [("bad", 1), ("", 0)] {
        let notes = Notes::holding(&V1, text);
        assert_eq!(notes.read(&V3), "");
        assert_eq!(notes.0.sum("corrupt_record"), faults);
    }
}

#[test]
fn a_new_version_of_one_kind_leaves_the_others_alone() {
    const OTHER: Kind = Kind::new("other");
    let notes = Notes::holding(&OTHER, "kept");
    notes.append(&V3, "new");
    assert_eq!((notes.read(&OTHER).as_str(), notes.0.sum(".fault.")), ("kept", 0));
}
