locals {
  base_url = coalesce(var.load_balancer_url, google_cloud_run_v2_service.this.uri)
}

resource "google_pubsub_topic" "source" {
  for_each = toset([for t in local.topics : basename(t.topic) if t.create_topic])

  project = var.project_id
  name    = each.key
  labels  = var.labels

  # Other entries, other subscribers and the publishers may still use the topic
  # when the entry that created it is removed.
  deletion_policy = var.force_destroy ? "DELETE" : "ABANDON"

  depends_on = [google_project_service.api]
}

resource "google_pubsub_subscription" "push" {
  for_each = local.topics

  project                    = var.project_id
  name                       = each.value.subscription
  topic                      = each.value.topic
  labels                     = var.labels
  filter                     = each.value.filter
  enable_message_ordering    = each.value.ordered
  ack_deadline_seconds       = each.value.ack_deadline_seconds
  message_retention_duration = "${each.value.retention_days * 86400}s"
  retain_acked_messages      = each.value.retain_acked_messages
  deletion_policy            = local.deletion_policies[each.key]

  # Never. By default, a subscription is deleted after 31 idle days.
  expiration_policy {
    ttl = ""
  }

  # A 429 or 503 uses up an attempt. With Google's defaults (retry at once, five
  # attempts), a short outage would dead-letter good messages.
  retry_policy {
    minimum_backoff = "10s"
    maximum_backoff = "600s"
  }

  dead_letter_policy {
    dead_letter_topic     = google_pubsub_topic.dead_letter[each.key].id
    max_delivery_attempts = each.value.max_delivery_attempts
  }

  # Without this block it is a pull subscription, and keeps its messages.
  dynamic "push_config" {
    for_each = each.value.paused ? [] : [true]
    content {
      push_endpoint = "${local.base_url}${each.value.path}"

      oidc_token {
        service_account_email = each.value.push_account
        audience              = local.audience
      }

      dynamic "no_wrapper" {
        for_each = each.value.unwrapped ? [true] : []
        content {
          write_metadata = true
        }
      }
    }
  }

  # Pushes start at once, so all that they need comes first.
  depends_on = [
    google_pubsub_topic.source,
    google_pubsub_subscription.dead_letter,
    google_pubsub_topic_iam_member.dead_letter_publisher,
    google_service_account_iam_member.token_creator,
    google_cloud_run_v2_service_iam_member.invoker,
  ]
}

resource "google_pubsub_topic" "dead_letter" {
  for_each = local.topics

  project         = var.project_id
  name            = each.value.dead_letter
  labels          = var.labels
  deletion_policy = local.deletion_policies[each.key]

  depends_on = [google_project_service.api]
}

# A topic with no subscription drops what it is sent.
resource "google_pubsub_subscription" "dead_letter" {
  for_each = local.topics

  project                    = var.project_id
  name                       = each.value.dead_letter
  topic                      = google_pubsub_topic.dead_letter[each.key].id
  labels                     = var.labels
  message_retention_duration = "${31 * 86400}s"
  deletion_policy            = local.deletion_policies[each.key]

  expiration_policy {
    ttl = ""
  }
}

# Pub/Sub dead-letters nothing unless it has both of these grants.
resource "google_pubsub_topic_iam_member" "dead_letter_publisher" {
  for_each = local.topics

  project = var.project_id
  topic   = google_pubsub_topic.dead_letter[each.key].name
  role    = "roles/pubsub.publisher"
  member  = local.pubsub_agent
}

resource "google_pubsub_subscription_iam_member" "dead_letter_subscriber" {
  for_each = local.topics

  project      = var.project_id
  subscription = google_pubsub_subscription.push[each.key].name
  role         = "roles/pubsub.subscriber"
  member       = local.pubsub_agent

  # A new filter replaces the subscription under the same name, and its grants go with it.
  lifecycle {
    replace_triggered_by = [google_pubsub_subscription.push[each.key].id]
  }
}
