//! The settings that we give UCX, named as its variables are, without `UCX_`.

use std::ffi::{CStr, CString};
use std::time::Duration;

/// The backend relies on these settings, so they replace the user's.
pub(super) const REQUIRED: [(&CStr, &CStr); 4] = [
    (c"RNDV_THRESH", c"131072"),
    // Without this, asking for peer error handling rules out shared memory.
    (c"MM_ERROR_HANDLING", c"y"),
    // If the peer dies during a blocking connect, UCX returns an endpoint that it is about to free, and then aborts.
    (c"TCP_CONN_NB", c"y"),
    // On a single rail messages arrive in order, so an answer to the last one shows that all have arrived.
    (c"MAX_EAGER_RAILS", c"1"),
];

/// Makes every transport wait at least `host_timeout` for a silent peer. By itself UCX gives up after 8 to 30 s.
/// A setting whose variable the user has set is left out.
pub(super) fn for_outages(host_timeout: Duration) -> Vec<(CString, CString)> {
    let is_unset = |(name, _): &(&str, String)| std::env::var_os(format!("UCX_{name}")).is_none();
    let pairs = timeouts(host_timeout).into_iter().filter(is_unset);
    pairs.filter_map(|(name, value)| CString::new(name).ok().zip(CString::new(value).ok())).collect()
}

fn timeouts(host_timeout: Duration) -> [(&'static str, String); 5] {
    // Linux allows at most 127 probes, and 32,767 s between two.
    let seconds = (host_timeout.as_secs_f64().ceil() as u64).clamp(30, 120 * 32_767);
    let interval = seconds.div_ceil(120).max(2);
    // A card retries 7 times at most, at an interval that is a power of two times 4.096 µs.
    let retry_nanoseconds = 4096 * (seconds * 1_000_000_000).div_ceil(8 * 4096).next_power_of_two();
    [
        ("TCP_KEEPINTVL", format!("{interval}s")),
        ("TCP_KEEPCNT", (seconds.div_ceil(interval) + 1).to_string()),
        // The two `RC_` settings also apply to the DC transport.
        ("RC_RETRY_COUNT", "7".into()),
        ("RC_TIMEOUT", format!("{}us", retry_nanoseconds / 1000)),
        ("UD_TIMEOUT", format!("{seconds}s")),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_transport_outlasts_the_host_timeout() {
        for seconds in [1, 90, 120, 121, 3600, 86_400] {
            let number = |(_, text): (_, String)| text.trim_end_matches(['u', 's']).parse::<u64>().unwrap();
            let [interval, probes, retries, retry_microseconds, datagram] =
                timeouts(Duration::from_secs(seconds)).map(number);
            assert!(probes <= 127 && interval * probes > seconds && datagram >= seconds);
            assert!((seconds..=2 * seconds.max(30)).contains(&((retries + 1) * retry_microseconds / 1_000_000)));
        }
        assert_eq!(timeouts(Duration::MAX)[0].1, "32767s");
    }
}
