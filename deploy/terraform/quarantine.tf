# Where unusable messages go: config.tf names this bucket as the sink `quarantine`.

resource "google_storage_bucket" "quarantine" {
  project                     = var.project_id
  name                        = local.quarantine_bucket
  location                    = var.region
  labels                      = var.labels
  uniform_bucket_level_access = true
  public_access_prevention    = "enforced"

  # Without it, the provider refuses to delete a bucket that has objects.
  force_destroy = var.force_destroy

  depends_on = [google_project_service.api]
}

# The service can add objects, but not read, replace or delete them.
resource "google_storage_bucket_iam_member" "quarantine" {
  bucket = google_storage_bucket.quarantine.name
  role   = "roles/storage.objectCreator"
  member = google_service_account.runtime.member
}

# A quarantined message is acked, so none of Pub/Sub's metrics shows it.
resource "google_monitoring_alert_policy" "quarantine" {
  count = var.alerts.enabled ? 1 : 0

  project               = var.project_id
  display_name          = "${var.name}: messages are being quarantined"
  severity              = "WARNING"
  combiner              = "OR"
  notification_channels = var.alerts.notification_channels
  user_labels           = var.labels

  conditions {
    display_name = "messages are being quarantined"
    condition_matched_log {
      filter = <<-EOT
        resource.type="cloud_run_revision"
        resource.labels.service_name="${var.name}"
        jsonPayload.event="message_quarantined"
      EOT
    }
  }

  alert_strategy {
    notification_rate_limit {
      period = "3600s"
    }
  }

  documentation {
    content   = "The log line has the cause. `pushweir quarantine list` shows the messages, and `pushweir quarantine replay` stores them once the cause is fixed."
    mime_type = "text/markdown"
  }

  depends_on = [google_project_service.api]
}
