//! OpenTelemetry's providers: Prometheus text always, and OTLP when the standard `OTEL_*` variables ask for it.

use std::time::Duration;

use opentelemetry::metrics::{Meter, MeterProvider};
use opentelemetry::trace::TracerProvider;
use opentelemetry::{Key, KeyValue};
use opentelemetry_otlp::{MetricExporter, SpanExporter};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::metrics::{Instrument, SdkMeterProvider, Stream};
use opentelemetry_sdk::trace::SdkTracerProvider;

use super::{Instruments, Tracer};
use crate::settings::Environment;

/// What is left of a shutdown's 8 s after the longest drain.
const FLUSH_TIMEOUT: Duration = Duration::from_millis(1200);
/// A few hundred routes would exceed the SDK's default of 2,000 series for each instrument. The SDK allocates for the
/// limit at startup, so each instrument's limit is sized for this many routes or sinks.
const MAX_ROUTES: usize = 14_000;

#[derive(Debug, thiserror::Error)]
pub(crate) enum ExportError {
    #[error("cannot export telemetry: {0}")]
    Exporter(#[source] Box<dyn std::error::Error + Send + Sync>),
    #[error("cannot export telemetry: OTEL_{signal}_EXPORTER is {value:?}; the choices are otlp and none")]
    UnknownExporter { signal: &'static str, value: String },
    #[error(
        "cannot export telemetry: the OTLP protocol is {0:?}; only http/protobuf is supported, usually on port 4318"
    )]
    UnsupportedProtocol(String),
}

pub(crate) struct Telemetry {
    pub(crate) meter: Meter,
    pub(crate) instruments: Instruments,
    /// `None` while tracing is off, so that nothing is paid for it.
    pub(crate) tracer: Option<Tracer>,
    registry: prometheus::Registry,
    meters: SdkMeterProvider,
    tracers: Option<SdkTracerProvider>,
}

/// These have a second label: an outcome, a state, or one of the few reasons that a route meets.
fn series_per_route(instrument: &str) -> usize {
    match instrument {
        "messaging.client.consumed.messages" | "pushweir.refusals" | "pushweir.route.state" => 8,
        _ => 1,
    }
}

impl Telemetry {
    /// `environment` decides what is exported. The SDK reads the finer `OTEL_*` settings from the process.
    pub(crate) fn new(environment: &Environment) -> Result<Self, ExportError> {
        let registry = prometheus::Registry::new();
        let reader = opentelemetry_prometheus::exporter()
            .with_registry(registry.clone())
            .scope_info_enabled(false)
            .build();
        let mut meters = SdkMeterProvider::builder()
            .with_resource(resource())
            .with_view(|instrument: &Instrument| {
                let limit = MAX_ROUTES * series_per_route(instrument.name());
                Stream::builder().with_cardinality_limit(limit).build().ok()
            })
            .with_reader(reader.map_err(|error| ExportError::Exporter(error.into()))?);
        if is_export_enabled("METRICS", environment)? {
            meters = meters.with_periodic_exporter(
                MetricExporter::builder()
                    .with_http()
                    .build()
                    .map_err(|error| ExportError::Exporter(error.into()))?,
            );
        }
        let mut tracers = None;
        if is_export_enabled("TRACES", environment)? {
            let exporter = SpanExporter::builder()
                .with_http()
                .build()
                .map_err(|error| ExportError::Exporter(error.into()))?;
            let builder =
                SdkTracerProvider::builder().with_resource(resource()).with_batch_exporter(exporter);
            tracers = Some(builder.build());
        }
        let meters = meters.build();
        let meter = meters.meter("pushweir");
        let tracer = tracers.as_ref().map(|tracers| Tracer::new(tracers.tracer("pushweir")));
        Ok(Self { instruments: Instruments::new(&meter), meter, tracer, registry, meters, tracers })
    }

    pub(crate) fn prometheus_text(&self) -> String {
        prometheus::TextEncoder::new().encode_to_string(&self.registry.gather()).unwrap_or_default()
    }

    /// Sends what is pending. A dead collector holds this up for a moment at most.
    pub(crate) async fn flush(&self) {
        let meters = self.meters.clone();
        let tracers = self.tracers.clone();
        let metrics = tokio::task::spawn_blocking(move || meters.shutdown());
        let traces = tokio::task::spawn_blocking(move || tracers.map(|tracers| tracers.shutdown()));
        if tokio::time::timeout(FLUSH_TIMEOUT, async { tokio::join!(metrics, traces) }).await.is_err() {
            tracing::warn!(
                event = "telemetry_flush_timed_out",
                "the final telemetry export timed out after {FLUSH_TIMEOUT:?}; check the collector"
            );
        }
    }
}

/// Whether a signal goes out over OTLP: when it has an endpoint or is asked for, and is not turned off.
fn is_export_enabled(signal: &'static str, environment: &Environment) -> Result<bool, ExportError> {
    let value = |name: &str| environment.get(name).map(|value| value.trim().to_lowercase());
    let setting = |name: &str| {
        value(&format!("OTEL_EXPORTER_OTLP_{signal}_{name}")).or(value(&format!("OTEL_EXPORTER_OTLP_{name}")))
    };
    let is_enabled = match value(&format!("OTEL_{signal}_EXPORTER")).as_deref() {
        _ if value("OTEL_SDK_DISABLED").as_deref() == Some("true") => false,
        None => setting("ENDPOINT").is_some(),
        Some("none" | "prometheus") => false,
        Some(list) if list.split(',').any(|name| name.trim() == "otlp") => true,
        Some(other) => {
            return Err(ExportError::UnknownExporter { signal, value: other.into() });
        }
    };
    match setting("PROTOCOL").filter(|protocol| is_enabled && protocol != "http/protobuf") {
        Some(other) => Err(ExportError::UnsupportedProtocol(other)),
        None => Ok(is_enabled),
    }
}

fn resource() -> Resource {
    static INSTANCE: std::sync::LazyLock<String> = std::sync::LazyLock::new(crate::message::unique_id);
    let given = Resource::builder().build();
    // Instances that share an identity overwrite each other's counters.
    let defaults = [
        ("service.name", "pushweir"),
        ("service.version", env!("CARGO_PKG_VERSION")),
        ("service.instance.id", &INSTANCE),
    ];
    let is_unset = |name| {
        given
            .get(&Key::from_static_str(name))
            .is_none_or(|value| value.as_str().starts_with("unknown_service"))
    };
    let missing = defaults.into_iter().filter(|(name, _)| is_unset(*name));
    Resource::builder()
        .with_attributes(missing.map(|(name, value)| KeyValue::new(name, value.to_owned())))
        .build()
}
