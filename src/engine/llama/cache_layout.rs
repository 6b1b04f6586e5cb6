//! Which caches a llama.cpp context has. A saved state can be parsed only with that knowledge.

use super::state::{Shape, State};
use crate::native::context::{Context, StatePart};
use crate::units::Tokens;

pub struct CacheLayout {
    /// The number of cells in each KV cache. A cell holds the keys and values of one token. A model
    /// with sliding-window layers has two caches, and the window's comes last. This is `None` for
    /// kinds of cache whose saved format we do not know.
    kv_cells: Option<Vec<Tokens>>,
    is_recurrent: bool,
    has_window: bool,
    has_spatial_positions: bool,
}

impl CacheLayout {
    pub fn of(context: &Context) -> Self {
        let traits = context.model().traits();
        Self {
            kv_cells: kv_cells_from_log(context.creation_log()),
            is_recurrent: traits.recurrent,
            has_window: traits.windowed,
            has_spatial_positions: traits.spatial_positions,
        }
    }

    /// Whether we know the format in which llama.cpp saves these caches.
    pub fn is_known(&self) -> bool {
        self.kv_cells.is_some()
    }

    /// Whether new tokens can overwrite what earlier ones left in the cache, so that removing the
    /// new tokens does not bring the earlier cache back. An unknown layout is assumed to do so.
    pub fn overwrites_itself(&self) -> bool {
        self.is_recurrent || self.has_window || !self.is_known()
    }

    /// Parses the bytes that `Context::save` returned for `part`. The result is `None` if the layout
    /// is unknown, or if the bytes do not match it.
    pub fn parse<'a>(&self, saved: &'a [u8], part: StatePart) -> Option<State<'a>> {
        let all_caches = self.kv_cells.as_deref()?;
        let caches = match part {
            StatePart::Whole => all_caches,
            // Among the KV caches, only that of a sliding window is ever overwritten.
            StatePart::Overwritten if self.has_window => std::slice::from_ref(all_caches.last()?),
            StatePart::Overwritten => &[],
        };
        let shape =
            Shape { caches, recurrent: self.is_recurrent, spatial: self.has_spatial_positions };
        State::parse(saved, shape)
    }
}

/// llama.cpp has no function that lists a context's caches, but it logs a line for each, such as
/// `llama_kv_cache: size = 90.00 MiB (  4096 cells,  30 layers, ...`.
fn kv_cells_from_log(log: &str) -> Option<Vec<Tokens>> {
    let mut caches = Vec::new();
    for line in log.lines() {
        // Older builds call it llama_kv_cache_unified.
        if line.starts_with("llama_kv_cache") && line.contains(": size = ") {
            let (before_cells, _) = line.split_once(" cells")?;
            let (_, number) = before_cells.rsplit_once('(')?;
            caches.push(Tokens(number.trim().parse().ok()?));
        }
    }
    // We know a full cache and a window's cache. Sparse attention adds one for its "indexer".
    // ik_llama.cpp, whose format we do not know, logs a "KV self size".
    if caches.len() > 2 || log.contains("indexer") || log.contains("KV self size") {
        return None;
    }
    Some(caches)
}
