//! Decodes CUPTI's activity records, which say what ran on a CUDA device, and when.

use crate::native::tensor::TensorType;

// A record starts with its kind. These are the values of `CUpti_ActivityKind` that we trace.
pub const KIND_MEMCPY: u32 = 1;
pub const KIND_MEMSET: u32 = 2;
pub const KIND_KERNEL: u32 = 10;

// These are the byte offsets of a record's fields, which are the same in every version of CUPTI.
// A transfer is a memcpy or a memset.
pub const START_OFFSET: usize = 16;
pub const END_OFFSET: usize = 24;
pub const TRANSFER_DEVICE_OFFSET: usize = 32;
pub const KERNEL_DEVICE_OFFSET: usize = 40;
pub const KERNEL_NAME_OFFSET: usize = 104;

/// One kernel, memcpy or memset that ran on a device.
#[derive(Clone, Debug, PartialEq)]
pub struct Activity {
    pub name: String,
    /// The ggml type that a kernel was compiled for, such as `q4_0`.
    pub stored_type: Option<String>,
    pub device: u32,
    /// `start` and `end` are in nanoseconds on CUPTI's clock. Zero means that the time is unknown.
    pub start: u64,
    pub end: u64,
}

/// Decodes the record at the start of `record`. Returns `None` if it is of another kind, or is cut
/// short. A record holds only the address of a kernel's name, which `text_at` reads.
pub fn decode(record: &[u8], text_at: impl Fn(usize) -> String) -> Option<Activity> {
    let mut stored_type = None;
    let (name, device_offset) = match u32::from_ne_bytes(field(record, 0)?) {
        KIND_MEMCPY => ("memcpy".to_owned(), TRANSFER_DEVICE_OFFSET),
        KIND_MEMSET => ("memset".to_owned(), TRANSFER_DEVICE_OFFSET),
        KIND_KERNEL => {
            let mangled = text_at(usize::from_ne_bytes(field(record, KERNEL_NAME_OFFSET)?));
            let (name, arguments) = split_mangled_name(&mangled);
            stored_type = first_ggml_type(arguments).map(|kind| kind.to_string());
            (name.to_owned(), KERNEL_DEVICE_OFFSET)
        }
        _ => return None,
    };
    Some(Activity {
        name,
        stored_type,
        device: u32::from_ne_bytes(field(record, device_offset)?),
        start: u64::from_ne_bytes(field(record, START_OFFSET)?),
        end: u64::from_ne_bytes(field(record, END_OFFSET)?),
    })
}

/// Returns the `N` bytes at `offset`, if the record is long enough.
fn field<const N: usize>(record: &[u8], offset: usize) -> Option<[u8; N]> {
    record.get(offset..)?.first_chunk().copied()
}

/// Splits a mangled C++ name into the function's own name, and the arguments that follow it.
///
/// A mangled name starts with `_Z`, and writes each identifier after its length. An `N` announces
/// namespaces, and an `L` a static function. So `_ZN7cutlass7Kernel2I...` is `cutlass::Kernel2<...>`.
fn split_mangled_name(mangled: &str) -> (&str, &str) {
    let Some(after_prefix) = mangled.strip_prefix("_Z") else { return (mangled, "") };
    let has_namespaces = after_prefix.starts_with('N');
    let mut name = mangled;
    let mut rest = after_prefix.trim_start_matches(['N', 'L']);
    while let Some((length, after_length)) = split_leading_number(rest)
        && let Some((identifier, after_identifier)) = after_length.split_at_checked(length)
    {
        name = identifier;
        rest = after_identifier;
        if !has_namespaces {
            break;
        }
    }
    (name, rest)
}

/// Finds a template argument such as `ggml_type2`, which is type number 2, or q4_0.
fn first_ggml_type(mangled_arguments: &str) -> Option<TensorType> {
    let (_, after) = mangled_arguments.split_once("ggml_type")?;
    let (number, _) = split_leading_number(after)?;
    TensorType::numbered(number)
}

/// Splits "13abc" into 13 and "abc".
fn split_leading_number(text: &str) -> Option<(usize, &str)> {
    let end_of_digits = text.find(|character: char| !character.is_ascii_digit())?;
    let (digits, rest) = text.split_at(end_of_digits);
    Some((digits.parse().ok()?, rest))
}

/// Sorts activities by their start, since CUPTI delivers its buffers in any order. It is an error
/// if there are none, or if one has no valid times.
pub fn sort_and_check(mut activities: Vec<Activity>) -> Result<Vec<Activity>, String> {
    if activities.is_empty() {
        return Err("CUPTI saw no kernel".into());
    }
    activities.sort_by_key(|activity| activity.start);
    for activity in &activities {
        if activity.start == 0 || activity.end < activity.start {
            return Err(format!("CUPTI has no time for {}", activity.name));
        }
    }
    Ok(activities)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In these tests, the "address" of a kernel's name is its index here.
    const NAMES: [&str; 3] = [
        "_Z13mul_mat_vec_qIL9ggml_type2ELi1ELb0EEvPKvS2_",
        "_ZN7cutlass7Kernel2I4GemmEEvNT_6ParamsE",
        "rmsnorm_f32",
    ];
    const RECORD_BYTES: usize = 112;
    const UNTRACED_KIND: u32 = 4;

    /// Builds a record for device 1. The offsets are written out, so that the test pins them.
    fn record(kind: u32, start: u64, end: u64, name: usize) -> Vec<u8> {
        let device_offset = if kind == KIND_KERNEL { 40 } else { 32 };
        let mut record = vec![0; RECORD_BYTES];
        record[..4].copy_from_slice(&kind.to_ne_bytes());
        record[16..24].copy_from_slice(&start.to_ne_bytes());
        record[24..32].copy_from_slice(&end.to_ne_bytes());
        record[device_offset..device_offset + 4].copy_from_slice(&1u32.to_ne_bytes());
        record[104..].copy_from_slice(&name.to_ne_bytes());
        record
    }

    fn read(records: &[Vec<u8>]) -> Result<Vec<Activity>, String> {
        let name_at = |index: usize| NAMES[index].to_owned();
        sort_and_check(records.iter().filter_map(|record| decode(record, name_at)).collect())
    }

    #[test]
    fn records_are_named_and_sorted_and_other_kinds_are_dropped() {
        let records = [
            record(KIND_KERNEL, 50, 60, 1),
            record(UNTRACED_KIND, 1, 2, 0),
            record(KIND_MEMCPY, 5, 9, 0),
            record(KIND_KERNEL, 20, 45, 0),
            record(KIND_KERNEL, 70, 71, 2),
        ];
        let activity = |name: &str, stored_type: Option<&str>, start, end| Activity {
            name: name.to_owned(),
            stored_type: stored_type.map(str::to_owned),
            device: 1,
            start,
            end,
        };
        let expected = [
            activity("memcpy", None, 5, 9),
            activity("mul_mat_vec_q", Some("q4_0"), 20, 45),
            activity("Kernel2", None, 50, 60),
            activity("rmsnorm_f32", None, 70, 71),
        ];
        assert_eq!(read(&records).unwrap(), expected);
    }

    #[test]
    fn a_missing_time_or_a_truncated_record_is_an_error() {
        let without_times = record(KIND_KERNEL, 0, 0, 2);
        assert!(read(&[without_times]).unwrap_err().contains("rmsnorm_f32"));
        let truncated = record(KIND_KERNEL, 1, 2, 2)[..100].to_vec();
        assert!(read(&[truncated]).unwrap_err().contains("no kernel"));
    }

    mod fuzz {
        use super::*;

        #[test]
        fn kernel_records() {
            let file = tempfile::NamedTempFile::new().unwrap();
            // Each input is a record, followed by the kernel's name.
            let seeds = NAMES.map(|name| [record(KIND_KERNEL, 1, 2, 0), name.into()].concat());
            crate::fuzzer::survives(file.path(), &seeds, || {
                let bytes = std::fs::read(file.path()).unwrap();
                decode(&bytes, |_| String::from_utf8_lossy(&bytes[RECORD_BYTES..]).into()).is_some()
            });
        }
    }
}
