locals {
  port = 8080

  # Above every ack deadline, so that pushweir answers before Cloud Run gives up.
  request_timeout_seconds = max([for t in local.topics : t.ack_deadline_seconds]...) + 10

  env = merge(local.collector_env, {
    PUSHWEIR_CONFIG      = "/etc/pushweir/pushweir.toml"
    GOOGLE_CLOUD_PROJECT = var.project_id
  })

  volumes = merge(
    {
      config = {
        secret  = google_secret_manager_secret.config.secret_id
        version = google_secret_manager_secret_version.config.version
        folder  = dirname(local.env.PUSHWEIR_CONFIG)
        file    = basename(local.env.PUSHWEIR_CONFIG)
      }
    },
    { for key, s in var.secret_files : "secret-${key}" => merge(s, { folder = "/secrets/${key}", file = "value" }) },
  )
}

resource "google_cloud_run_v2_service" "this" {
  project             = var.project_id
  location            = var.region
  name                = var.name
  labels              = var.labels
  deletion_protection = var.deletion_protection
  custom_audiences    = [local.audience]

  # Pushes from this project's subscriptions to the run.app URL count as internal.
  ingress = var.load_balancer_url == null ? "INGRESS_TRAFFIC_INTERNAL_ONLY" : "INGRESS_TRAFFIC_INTERNAL_LOAD_BALANCER"

  template {
    service_account                  = google_service_account.runtime.email
    timeout                          = "${local.request_timeout_seconds}s"
    max_instance_request_concurrency = var.concurrency

    scaling {
      min_instance_count = var.min_instances
      max_instance_count = var.max_instances
    }

    dynamic "vpc_access" {
      for_each = var.vpc[*]
      content {
        egress = vpc_access.value.all_traffic ? "ALL_TRAFFIC" : "PRIVATE_RANGES_ONLY"
        network_interfaces {
          network    = vpc_access.value.network
          subnetwork = vpc_access.value.subnetwork
          tags       = vpc_access.value.tags
        }
      }
    }

    dynamic "volumes" {
      for_each = local.volumes
      content {
        name = volumes.key
        secret {
          secret = volumes.value.secret
          items {
            path    = volumes.value.file
            version = volumes.value.version
          }
        }
      }
    }

    containers {
      name       = "pushweir"
      image      = var.image
      args       = ["serve"]
      depends_on = keys(local.sidecars)

      # Cloud Run caps an HTTP/1 port at 800 requests a second for each instance.
      ports {
        name           = "h2c"
        container_port = local.port
      }

      resources {
        limits            = { cpu = tostring(var.cpu), memory = "${var.memory_mib}Mi" }
        cpu_idle          = var.billing == "request"
        startup_cpu_boost = true
      }

      dynamic "env" {
        for_each = local.env
        content {
          name  = env.key
          value = env.value
        }
      }

      dynamic "env" {
        for_each = var.secret_env
        content {
          name = env.key
          value_source {
            secret_key_ref {
              secret  = env.value.secret
              version = env.value.version
            }
          }
        }
      }

      dynamic "volume_mounts" {
        for_each = local.volumes
        content {
          name       = volume_mounts.key
          mount_path = volume_mounts.value.folder
        }
      }

      # Probes speak HTTP/1, which pushweir serves on the same port.
      startup_probe {
        period_seconds    = 1
        timeout_seconds   = 1
        failure_threshold = 30
        http_get {
          path = "/health/ready"
          port = local.port
        }
      }

      # Slow to fail: failing it kills every request that the instance holds.
      liveness_probe {
        period_seconds    = 15
        timeout_seconds   = 5
        failure_threshold = 4
        http_get {
          path = "/health/live"
          port = local.port
        }
      }
    }

    dynamic "containers" {
      for_each = local.sidecars
      content {
        name  = containers.key
        image = containers.value.image
        args  = containers.value.args

        resources {
          limits   = containers.value.limits
          cpu_idle = var.billing == "request"
        }

        dynamic "env" {
          for_each = containers.value.env
          content {
            name  = env.key
            value = env.value
          }
        }

        startup_probe {
          period_seconds    = 1
          timeout_seconds   = 1
          failure_threshold = 60
          http_get {
            path = "/"
            port = containers.value.health_port
          }
        }
      }
    }
  }

  # Cloud Run refuses a revision whose account cannot read its secrets, and
  # the first message may be one for the quarantine, or name a schema revision.
  depends_on = [
    google_secret_manager_secret_iam_member.config,
    google_secret_manager_secret_iam_member.sinks,
    google_storage_bucket_iam_member.quarantine,
    google_project_iam_member.schema_viewer,
  ]
}
