//! The shared budget: one suite that every store passes, and what is particular to each store.

mod outages;
#[path = "../support/redis_server.rs"]
mod redis_server;
mod rules;
mod site;
mod sizing;
mod slots;
mod stores;

/// Makes a test of each case on each store.
macro_rules! on_every_store {
    ($($case:ident),* $(,)?) => {
        mod memory {
            $(#[tokio::test(start_paused = true)]
            async fn $case() {
                super::$case($crate::site::Site::on_memory()).await;
            })*
        }
        mod sqlite {
            $(#[tokio::test(start_paused = true)]
            async fn $case() {
                super::$case($crate::site::Site::on_sqlite()).await;
            })*
        }
        mod redis {
            $(#[tokio::test(start_paused = true)]
            #[ignore = "needs redis-server"]
            async fn $case() {
                super::$case($crate::site::Site::on_redis()).await;
            })*
        }
    };
}
pub(crate) use on_every_store;
