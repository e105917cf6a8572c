//! Acks on the emulator's exactly-once subscriptions.

mod with_servers {
    use rustix::process::Signal;
    use serde_json::json;

    use crate::harness::*;

    const PULL_KEYS: &str = "subscriptions = ['orders']\npull = true";

    async fn start_source(message_count: usize) -> PullSource {
        let source = PullSource::start(json!({ "enableExactlyOnceDelivery": true })).await;
        source.publish(&[("", "text")], message_count);
        source
    }

    #[tokio::test(flavor = "multi_thread")]
    #[ignore = "needs the Pub/Sub emulator: run tests/servers/run"]
    async fn pull_exits_only_once_its_acks_are_confirmed() {
        let source = start_source(10).await;
        let workspace = source.create_workspace(&(route("") + FILE_SINK)).await;
        for (flags, acked_count) in [("--ack --batch-size 4", 10), ("CONFIG --route main", 20)] {
            let run = workspace.run(&format!("pull orders -n 10 {flags}")).await;
            assert!(run.status == Some(0) && run.stderr.contains("acked 10\n"), "{run:?}");
            assert_eq!(source.proxy.acked_count(), acked_count);
            assert_eq!(source.proxy.state.lock().nack_count, 0);
            source.publish(&[("", "text")], 10);
        }
    }

    #[tokio::test(flavor = "multi_thread")]
    #[ignore = "needs the Pub/Sub emulator: run tests/servers/run"]
    async fn pull_counts_no_ack_that_is_refused_or_never_answered() {
        let source = start_source(0).await;
        let workspace = source.create_workspace("").await;
        for (fault, reason) in
            [(GrpcFault::PermissionDenied, "PERMISSION_DENIED"), (GrpcFault::Stall, "timed out")]
        {
            source.publish(&[("", "text")], 10);
            source.proxy.set_fault(fault);
            let run = workspace.run("pull orders --ack -n 10").await;
            assert_eq!((run.status, run.stdout.lines().count()), (Some(1), 10), "{run:?}");
            for expected in ["acked 0\n", "did not confirm 10 acks", reason] {
                assert!(run.stderr.contains(expected), "{expected}: {run:?}");
            }
        }
    }

    #[tokio::test(flavor = "multi_thread")]
    #[ignore = "needs the Pub/Sub emulator: run tests/servers/run"]
    async fn a_pull_route_confirms_the_acks_of_messages_that_it_stores_during_shutdown() {
        let source = start_source(10).await;
        let api = Destination::start().await;
        api.mock.stall(true);
        let sink = api.sink("out", "batch = { linger = '2s', max_messages = 10 }");
        let mut receiver = source.create_workspace(&(route(PULL_KEYS) + &sink)).await.serve().await;
        until("the write is in progress", async || api.mock.requests() == 1).await;
        source.proxy.set_fault(GrpcFault::Stall);
        receiver.signal(Signal::TERM);
        receiver.logs("shutting down").await;
        api.mock.stall(false);
        until("the acks are sent", async || source.proxy.state.lock().stalled_call_count > 0).await;
        source.proxy.set_fault(GrpcFault::None);
        assert_eq!(receiver.exit().await, Some(0));
        assert_eq!((api.records().len(), source.proxy.acked_count()), (10, 10));
        assert_eq!(source.proxy.state.lock().nack_count, 0);
    }

    #[tokio::test(flavor = "multi_thread")]
    #[ignore = "needs the Pub/Sub emulator: run tests/servers/run"]
    async fn a_pull_route_logs_a_refused_ack_and_continues() {
        let source = start_source(1).await;
        source.proxy.set_fault(GrpcFault::PermissionDenied);
        let receiver = source.create_workspace(&(route(PULL_KEYS) + FILE_SINK)).await.serve().await;
        receiver.logs("Pub/Sub did not confirm an ack on projects/p/subscriptions/orders").await;
        source.proxy.set_fault(GrpcFault::None);
        source.publish(&[("", "text")], 1);
        until("a message is acked", async || source.proxy.acked_count() > 0).await;
    }
}
