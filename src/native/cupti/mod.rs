//! CUPTI's activity records: what ran on a CUDA device, and when by its own clock.

#[cfg(feature = "cupti")]
mod session;

#[cfg(feature = "cupti")]
pub use session::Session;

/// `CUpti_ActivityKind`.
const COPY: u32 = 1;
const FILL: u32 = 2;
const KERNEL: u32 = 10;

/// Every version of these records keeps its fields in these places.
const START: usize = 16;
const END: usize = 24;
const TRANSFER_DEVICE: usize = 32;
const KERNEL_DEVICE: usize = 40;
const KERNEL_NAME: usize = 104;

#[derive(Clone, Debug, PartialEq)]
pub struct Activity {
    pub name: String,
    /// The ggml type that a kernel was compiled for.
    pub stored_type: Option<String>,
    pub device: u32,
    /// In CUPTI's nanoseconds.
    pub start: u64,
    pub end: u64,
}

fn field<const N: usize>(record: &[u8], offset: usize) -> Option<[u8; N]> {
    record.get(offset..)?.first_chunk().copied()
}

/// The function's own name, and its first ggml type, from a mangled C++ name.
fn demangle(mangled: &str) -> (String, Option<String>) {
    let leading_number = |text: &str| {
        let digits = text.find(|it: char| !it.is_ascii_digit())?;
        Some((text[..digits].parse::<usize>().ok()?, digits))
    };
    let (mut name, mut rest) = (mangled, mangled.strip_prefix("_Z").unwrap_or_default());
    let is_nested = rest.starts_with('N');
    rest = rest.trim_start_matches(['N', 'L']);
    while let Some((length, digits)) = leading_number(rest)
        && let Some(parts) = rest[digits..].split_at_checked(length)
    {
        (name, rest) = parts;
        if !is_nested {
            break;
        }
    }
    let number = rest.split_once("ggml_type").and_then(|(_, after)| leading_number(after));
    let stored = number.and_then(|(number, _)| super::tensor::TensorType::numbered(number));
    (name.to_owned(), stored.map(|kind| kind.to_string()))
}

/// `record` runs from a record's start to its buffer's end; `text_at` reads the name at an address.
fn decode(record: &[u8], text_at: impl Fn(usize) -> String) -> Option<Activity> {
    let ((name, stored_type), device) = match u32::from_ne_bytes(field(record, 0)?) {
        COPY => (("memcpy".into(), None), TRANSFER_DEVICE),
        FILL => (("memset".into(), None), TRANSFER_DEVICE),
        KERNEL => {
            (demangle(&text_at(usize::from_ne_bytes(field(record, KERNEL_NAME)?))), KERNEL_DEVICE)
        }
        _ => return None,
    };
    let time = |offset| field(record, offset).map(u64::from_ne_bytes);
    let device = u32::from_ne_bytes(field(record, device)?);
    Some(Activity { name, stored_type, device, start: time(START)?, end: time(END)? })
}

/// In the order in which they began. Buffers come in any order, and a time of zero is unknown.
fn in_order(mut activities: Vec<Activity>) -> Result<Vec<Activity>, String> {
    activities.sort_by_key(|activity| activity.start);
    match activities.iter().find(|it| it.start == 0 || it.end < it.start) {
        Some(activity) => Err(format!("CUPTI has no time for {}", activity.name)),
        None if activities.is_empty() => Err("CUPTI saw no kernel".into()),
        None => Ok(activities),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NAMES: [&str; 3] = [
        "_Z13mul_mat_vec_qIL9ggml_type2ELi1ELb0EEvPKvS2_",
        "_ZN7cutlass7Kernel2I4GemmEEvNT_6ParamsE",
        "rmsnorm_f32",
    ];

    fn record(kind: u32, start: u64, end: u64, name: usize) -> Vec<u8> {
        let mut record = vec![0; 112];
        record[..4].copy_from_slice(&kind.to_ne_bytes());
        record[16..32].copy_from_slice(bytemuck::cast_slice(&[start, end]));
        record[if kind == 10 { 40 } else { 32 }..][..4].copy_from_slice(&1u32.to_ne_bytes());
        record[104..].copy_from_slice(&name.to_ne_bytes());
        record
    }

    fn read(records: &[Vec<u8>]) -> Result<Vec<Activity>, String> {
        in_order(records.iter().filter_map(|it| decode(it, |index| NAMES[index].into())).collect())
    }

    #[test]
    fn records_are_named_ordered_and_rid_of_other_kinds() {
        let records = [
            record(10, 50, 60, 1),
            record(4, 1, 2, 0),
            record(1, 5, 9, 0),
            record(10, 20, 45, 0),
            record(10, 70, 71, 2),
        ];
        let activities = read(&records).unwrap();
        let seen = activities
            .iter()
            .map(|it| (it.name.as_str(), it.stored_type.as_deref(), it.device, it.end - it.start));
        let expected = [
            ("memcpy", None, 1, 4),
            ("mul_mat_vec_q", Some("q4_0"), 1, 25),
            ("Kernel2", None, 1, 10),
            ("rmsnorm_f32", None, 1, 1),
        ];
        assert_eq!(Vec::from_iter(seen), expected);
    }

    mod damage {
        use super::*;

        #[test]
        fn kernel_records() {
            let file = tempfile::NamedTempFile::new().unwrap();
            let seeds = NAMES.map(|name| [record(KERNEL, 1, 2, 0), name.into()].concat());
            crate::fuzzer::survives(file.path(), &seeds, || {
                let bytes = std::fs::read(file.path()).unwrap();
                decode(&bytes, |_| String::from_utf8_lossy(&bytes[112..]).into()).is_some()
            });
        }
    }

    #[test]
    fn a_missing_time_or_a_cut_record_gives_no_figure() {
        assert!(read(&[record(10, 0, 0, 2)]).unwrap_err().contains("rmsnorm_f32"));
        assert!(read(&[record(10, 1, 2, 2)[..100].to_vec()]).unwrap_err().contains("no kernel"));
    }
}
