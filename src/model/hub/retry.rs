//! Whether a failed request is tried again, and after how long.

use std::time::Duration;

use reqwest::header::{HeaderMap, RETRY_AFTER};

use super::failure::Failure;
use crate::progress::Progress;

/// How often in a row a request may fail before we give up.
const MAX_FAILURES: u32 = 4;
/// The pause after the first failure, if the server names none. It doubles with each failure.
const FIRST_PAUSE: Duration = Duration::from_millis(200);
/// The hub counts requests in windows of five minutes, so its limit is lifted within this time.
pub(super) const FULL_WAIT: Duration = Duration::from_secs(310);
/// This shorter wait applies when the cache has the model, so that waiting could only bring a newer commit.
pub(super) const SHORT_WAIT: Duration = Duration::from_secs(1);

/// How long the server asks us to wait. If it says so in two ways, the longer time counts.
pub(super) fn requested_wait(headers: &HeaderMap) -> Option<Duration> {
    let retry_after = headers.get(RETRY_AFTER).and_then(|value| value.to_str().ok());
    let mut longest = retry_after.and_then(parse_retry_after);
    for value in headers.get_all("ratelimit") {
        for quota in value.to_str().unwrap_or_default().split(',') {
            longest = longest.max(time_until_reset(quota));
        }
    }
    longest
}

/// `Retry-After` holds either seconds or a date.
fn parse_retry_after(value: &str) -> Option<Duration> {
    if let Ok(seconds) = value.parse() {
        return Some(Duration::from_secs(seconds));
    }
    let date = jiff::fmt::rfc2822::parse(value).ok()?;
    let remaining = date.timestamp().duration_since(jiff::Timestamp::now());
    Some(remaining.try_into().unwrap_or(Duration::ZERO))
}

/// Reads one quota of the `RateLimit` header, such as `"api";r=0;t=55`, in which `r` is the
/// number of requests left and `t` the seconds until the reset. The hub sends the header with
/// every answer, so only a quota that is used up asks for a wait.
fn time_until_reset(quota: &str) -> Option<Duration> {
    let parameter = |prefix: &str| -> Option<u64> {
        quota.split(';').find_map(|part| part.trim().strip_prefix(prefix))?.parse().ok()
    };
    if parameter("r=").is_some_and(|requests_left| requests_left > 0) {
        return None;
    }
    // The seconds are whole, so the reset may come up to one second later than they say.
    Some(Duration::from_secs(parameter("t=")?.saturating_add(1)))
}

/// The failures of one request or download so far.
pub(super) struct Retries {
    failures_in_a_row: u32,
    /// Whether the attempt that just ended brought new bytes.
    made_progress: bool,
    longest_wait: Duration,
    progress: Progress,
}

impl Retries {
    pub fn new(longest_wait: Duration, progress: Progress) -> Self {
        Self { failures_in_a_row: 0, made_progress: false, longest_wait, progress }
    }

    /// Starts the count anew, since a large download may break any number of times and still end.
    pub fn note_progress(&mut self) {
        self.failures_in_a_row = 0;
        self.made_progress = true;
    }

    /// Sleeps until the next attempt is due, or gives the failure back if there is to be none.
    pub fn wait_after(&mut self, failure: Failure) -> Result<(), Failure> {
        let made_progress = std::mem::take(&mut self.made_progress);
        let backoff = FIRST_PAUSE * 2u32.pow(self.failures_in_a_row);
        let pause = match failure {
            Failure::Status { code: 408 | 429 | 500.., retry_after } => {
                retry_after.unwrap_or(backoff)
            }
            Failure::Broken(_) => backoff,
            Failure::Stalled(_) if made_progress => backoff,
            _ => return Err(failure),
        };
        self.failures_in_a_row += 1;
        if self.failures_in_a_row >= MAX_FAILURES || pause > self.longest_wait {
            return Err(failure);
        }
        if pause > SHORT_WAIT {
            let seconds = pause.as_secs();
            self.progress
                .note(format!("note: the hub asks us to wait; trying again in {seconds} s"));
        }
        std::thread::sleep(pause);
        Ok(())
    }
}
