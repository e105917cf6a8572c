# One topic, stored through an HTTP API. Guide: docs/deploy-cloud-run.md

module "pushweir" {
  source = "../.."

  project_id    = var.project_id
  region        = var.region
  image         = var.image
  force_destroy = var.force_destroy

  topics = {
    events = { create_topic = true, sinks = ["out"] }
  }

  sinks = {
    out = {
      type    = var.sink_url == null ? "stdout" : "http"
      url     = var.sink_url
      headers = var.sink_secret == null ? null : { Authorization = { env = "SINK_AUTH" } }
    }
  }

  secret_env = var.sink_secret == null ? {} : { SINK_AUTH = var.sink_secret }
}
