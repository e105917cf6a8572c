//! The sinks that speak gRPC.

use serde_json::json;

use super::{Fault, Rig, config};
use crate::harness::*;

async fn start_receiver(sink_keys: &str, address: &str) -> Receiver {
    Receiver::start(&config(&format!("[sinks.out]\n{sink_keys}\nendpoint = 'http://{address}'"))).await
}

mod pubsub_with_servers {
    use super::*;

    struct Pubsub {
        emulator: Emulator,
        proxy: GrpcProxy,
    }

    impl Rig for Pubsub {
        async fn start(&mut self) -> Receiver {
            start_receiver("type = 'pubsub'\ntopic = 'projects/p/topics/orders'", &self.proxy.address).await
        }

        fn bad_payload(&self, marker: &str) -> String {
            format!("poison {marker}")
        }

        async fn set(&mut self, _: &Receiver, fault: Fault) {
            self.proxy.set_fault(match fault {
                Fault::None => GrpcFault::None,
                Fault::BadCredentials => GrpcFault::PermissionDenied,
                Fault::Overload => GrpcFault::ResourceExhausted,
                Fault::Timeout => GrpcFault::Stall,
                Fault::CutAfterWrite => GrpcFault::CutAfterWrite,
                Fault::UnreadableSuccess => GrpcFault::EmptyResponse,
            });
        }

        async fn contents(&mut self, _: &Receiver) -> String {
            json!(self.emulator.drain("orders")).to_string()
        }
    }

    async fn start_rig() -> Pubsub {
        let emulator = Emulator::start_with_subscription(json!({})).await;
        Pubsub { proxy: GrpcProxy::start(&emulator).await, emulator }
    }

    crate::conformance::conforms!(#[ignore = "needs the Pub/Sub emulator: run tests/servers/run"] all start_rig().await);
}

#[cfg(feature = "bigquery")]
mod bigquery_with_servers {
    use super::*;

    struct BigQuery(Fake);

    impl Rig for BigQuery {
        async fn start(&mut self) -> Receiver {
            start_receiver("type = 'bigquery'\ndataset = 'p.d'", &self.0.address).await
        }

        fn bad_payload(&self, marker: &str) -> String {
            format!("poison {marker}")
        }

        async fn set(&mut self, _: &Receiver, fault: Fault) {
            self.0.fault(&format!("{fault:?}"));
        }

        async fn contents(&mut self, _: &Receiver) -> String {
            self.0.ask(json!({ "do": "show" })).to_string()
        }
    }

    fn rig() -> BigQuery {
        let mut fake = Fake::bigquery();
        fake.ask(json!({ "do": "create", "sql": BIGQUERY_MESSAGES }));
        BigQuery(fake)
    }

    crate::conformance::conforms!(#[ignore = "needs Python's gRPC: run tests/servers/run"] all rig());
}
