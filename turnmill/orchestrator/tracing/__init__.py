"""Each row as an OpenTelemetry trace. Imported only when tracing is on."""
