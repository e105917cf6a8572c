# Many topics on one service. Guide: docs/many-topics.md

module "pushweir" {
  source = "../.."

  project_id    = var.project_id
  region        = var.region
  image         = var.image
  force_destroy = var.force_destroy

  billing         = "instance"
  max_instances   = 20
  collector_image = var.collector_image
  alerts          = { notification_channels = var.notification_channels }

  topics = {
    # No other topic's token is accepted on this route.
    orders = {
      create_topic     = true
      own_push_account = true
      ordered          = true
      sinks            = ["orders"]
      quarantine       = "rejects"
    }

    # A second subscription to the same topic: an outage of the analytics API
    # does not hold up the orders API.
    orders-analytics = {
      topic  = "orders"
      filter = "attributes.env = \"prod\""
      sinks  = ["analytics"]
    }

    clicks = {
      create_topic          = true
      retain_acked_messages = false
      sinks                 = ["analytics"]
    }

    heartbeats = {
      create_topic         = true
      unwrapped            = true
      ack_deadline_seconds = 20
      retention_days       = 1
      sinks                = ["log"]
    }

    # Collects messages, and delivers them once `paused` is removed.
    refunds = {
      create_topic = true
      paused       = true
      sinks        = ["orders"]
    }
  }

  route_settings = {
    orders = { codec = "json" }
    clicks = { max_outstanding_messages = 500 }
  }

  sinks = {
    orders    = { type = "http", url = "${var.api_url}/orders" }
    analytics = { type = "http", url = "${var.api_url}/analytics", gzip = true, batch = { max_messages = 500 } }
    rejects   = { type = "http", url = "${var.api_url}/rejects" }
    log       = { type = "stdout" }
  }
}
