# Cloud Run behind a global external Application Load Balancer.
# Guide: docs/deploy-load-balancer.md

module "pushweir" {
  source = "../.."

  project_id    = var.project_id
  region        = var.region
  image         = var.image
  force_destroy = var.force_destroy

  load_balancer_url = "https://${var.domain}"
  audience          = "https://${var.domain}"

  topics = {
    events = { create_topic = true, paused = var.paused, sinks = ["out"] }
  }

  sinks = {
    out = { type = var.sink_url == null ? "stdout" : "http", url = var.sink_url }
  }
}
