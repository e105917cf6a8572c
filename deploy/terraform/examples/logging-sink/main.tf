# The project's logs, from a Cloud Logging sink to an HTTP API.
# Guide: docs/deploy-cloud-run.md

module "pushweir" {
  source = "../.."

  project_id    = var.project_id
  region        = var.region
  image         = var.image
  force_destroy = var.force_destroy
  name          = "pushweir-logs"

  topics = {
    entries = { topic = "exported-logs", create_topic = true, sinks = ["out"] }
  }

  route_settings = {
    entries = { codec = "json" }
  }

  sinks = {
    out = {
      type    = "http"
      url     = var.sink_url
      gzip    = true
      headers = var.sink_secret == null ? null : { Authorization = { env = "SINK_AUTH" } }
    }
  }

  secret_env = var.sink_secret == null ? {} : { SINK_AUTH = var.sink_secret }
}
