//! Logs on stderr, and the daemon's traces.

use std::io::{self, IsTerminal};

use anyhow::{Context, Result};
use opentelemetry::trace::TracerProvider;
use opentelemetry_otlp::{SpanExporter, WithExportConfig, WithTonicConfig};
use opentelemetry_sdk::{Resource, trace::SdkTracerProvider};
use tonic::transport::ClientTlsConfig;
use tracing::{Level, Metadata};
use tracing_subscriber::{
    EnvFilter, Layer, Registry,
    filter::{FilterExt, Targets, filter_fn},
    layer::SubscriberExt,
    util::SubscriberInitExt,
};
use turnpoint_coordinator::TRACES;
use turnpoint_llm::Url;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Format {
    Text,
    /// An object on each line
    Json,
}

/// `usual` is the filter for when `TURNPOINT_LOG` gives none.
pub fn start(usual: &str) {
    tracing_subscriber::registry().with(lines(usual, Format::Text)).init();
}

/// Call within a runtime. What it returns sends its last spans when it is shut down.
pub fn start_for_the_daemon(
    format: Format,
    collector: Option<&Url>,
) -> Result<Option<SdkTracerProvider>> {
    let provider = collector.map(provider).transpose()?;
    let traces = provider.as_ref().map(|provider| {
        let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("turnpoint"));
        layer.with_filter(Targets::new().with_target(TRACES, Level::INFO))
    });
    tracing_subscriber::registry()
        .with(lines("info,object_store=warn,tokio_postgres=warn", format))
        .with(traces)
        .init();
    Ok(provider)
}

fn provider(collector: &Url) -> Result<SdkTracerProvider> {
    let mut exporter = SpanExporter::builder().with_tonic().with_endpoint(collector.as_str());
    if collector.scheme() == "https" {
        exporter = exporter.with_tls_config(ClientTlsConfig::new().with_native_roots());
    }
    let exporter = exporter.build().context("cannot export traces")?;
    let name = std::env::var("OTEL_SERVICE_NAME").unwrap_or("turnpoint".into());
    let resource = Resource::builder().with_service_name(name).build();
    Ok(SdkTracerProvider::builder().with_resource(resource).with_batch_exporter(exporter).build())
}

fn lines(usual: &str, format: Format) -> impl Layer<Registry> {
    let chosen = std::env::var("TURNPOINT_LOG").ok().filter(|filter| !filter.is_empty());
    let is_no_trace = filter_fn(|it: &Metadata| it.target() != TRACES);
    // Its report of a failed write would itself panic on a closed stderr.
    let layer = tracing_subscriber::fmt::layer().with_writer(io::stderr).log_internal_errors(false);
    let layer = match format {
        Format::Text => layer
            .with_ansi(io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none())
            .boxed(),
        Format::Json => layer.json().flatten_event(true).boxed(),
    };
    layer.with_filter(EnvFilter::new(chosen.as_deref().unwrap_or(usual)).and(is_no_trace))
}
