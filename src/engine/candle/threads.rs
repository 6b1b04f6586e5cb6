//! Sets the number of threads that candle computes with.

use std::sync::Once;

use crate::error::{Error, Result};
use crate::native::system;

/// candle has two thread pools, its own and rayon's. Each takes its size from an environment
/// variable when it is first used, and keeps that size. So only the first call in a process can
/// choose the count, and a later call fails if it asks for another.
pub fn use_threads(threads: u32) -> Result<()> {
    static SET_VARIABLES: Once = Once::new();
    SET_VARIABLES.call_once(|| {
        for name in ["RAYON_NUM_THREADS", "CANDLE_NUM_THREADS"] {
            system::set_variable(name, &threads.to_string());
        }
    });

    // In candle's own pool, the calling thread computes beside the workers.
    let own_pool_size = candle_core::utils::barrier_pool().n_workers() + 1;
    for size in [own_pool_size, rayon::current_num_threads()] {
        if size != threads as usize {
            return Err(Error::Unsupported(format!(
                "candle's thread count is fixed at {size} in this process; {threads} needs another"
            )));
        }
    }
    Ok(())
}
