//! The built-in prompts of `run --workload`.

use crate::error::{Error, Result};
use crate::record::{Request, Workload};

const PROSE: &str = "Write a long, detailed story about a ferry pilot who must cross a river in \
    thick fog on the night of a village wedding.";

const CODE: &str = "Write a Python module that reads a CSV file of train departures, groups them \
    by station, and prints each station's longest wait. Include type hints and unit tests.";

/// The `copy` workload asks the model to repeat this list, which is the best case for n-gram
/// drafts.
const LIST: &str = "\
1. The orchard lies on a slope above the river, where the frost drains away before it can harm the blossom.
2. Its oldest trees were planted by a schoolteacher who wanted fruit for every month of the year.
3. She kept a notebook in which she wrote down the first flower, the first wasp and the last apple of each season.
4. Her grandchildren found the notebook behind a shelf of jars, and they have added a page every autumn since.
5. The pages show that spring now arrives eleven days earlier than it did, and that the pears ripen before the plums are picked.
6. Visitors may read a copy in the packing shed, where the cider press stands idle until October.";

/// Writes the text of the `long` workload: about 2,000 tokens, in which no two lines are alike.
fn logbook() -> String {
    const PLACES: [&str; 7] = ["pier", "lock", "bridge", "quarry", "mill", "weir", "boatyard"];
    const CARGOES: [&str; 5] = ["timber", "gravel", "flour", "coal", "bricks"];
    let mut text = String::new();
    for day in 1..=90 {
        let place = PLACES[day % PLACES.len()];
        let cargo = CARGOES[day % CARGOES.len()];
        // The factors are arbitrary. They scatter the weights between 10 and 98.
        let tons = day * 37 % 89 + 10;
        text += &format!(
            "On day {day} the barge reached the {place} and unloaded {tons} tons of {cargo}.\n"
        );
    }
    text
}

/// Returns the workload named `prose`, `code`, `copy` or `long`.
pub fn built_in(name: &str) -> Result<Workload> {
    let prompt = match name {
        "prose" => PROSE.to_owned(),
        "code" => CODE.to_owned(),
        "copy" => format!("{LIST}\n\nRepeat the list above, word for word."),
        "long" => format!("{}\nDescribe in detail how this barge spent its season.", logbook()),
        _ => {
            let known = "prose, code, copy and long";
            return Err(Error::Usage(format!("there is no workload {name}, only {known}")));
        }
    };
    Ok(Workload::new(name, Request::new(prompt)))
}
