variable "project_id" {
  description = "The project of the service and its subscriptions."
  type        = string

  validation {
    condition     = can(regex("^[a-z][a-z0-9-]{4,28}[a-z0-9]$", var.project_id))
    error_message = "Give the project's id, not its number or name. Domain-scoped ids are not supported."
  }
}

variable "region" {
  description = "The region of the service and the quarantine bucket."
  type        = string
}

variable "image" {
  description = "The pushweir image, built from deploy/Dockerfile."
  type        = string
}

variable "name" {
  description = "The service's name, and the prefix of everything else."
  type        = string
  default     = "pushweir"

  validation {
    condition     = can(regex("^[a-z][a-z0-9-]{0,14}[a-z0-9]$", var.name)) && !startswith(var.name, "goog")
    error_message = "The name takes 2 to 16 lower-case letters, digits and hyphens, starts with a letter, and does not start with goog."
  }
}

# Topics and sinks

variable "topics" {
  description = "One push subscription and one route for each entry. The fields are listed in docs/many-topics.md."
  type = map(object({
    sinks                 = list(string)
    quarantine            = optional(string, "quarantine")
    topic                 = optional(string)
    create_topic          = optional(bool, false)
    filter                = optional(string)
    paused                = optional(bool, false)
    ordered               = optional(bool, false)
    unwrapped             = optional(bool, false)
    ack_deadline_seconds  = optional(number, 60)
    retention_days        = optional(number, 7)
    retain_acked_messages = optional(bool, true)
    max_delivery_attempts = optional(number, 100)
    own_push_account      = optional(bool, false)
    push_account          = optional(string)
    allow_deletion        = optional(bool, false)
  }))

  validation {
    condition     = length(var.topics) > 0 && alltrue([for key in keys(var.topics) : can(regex("^[a-z][a-z0-9-]{1,61}[a-z0-9]$", key))])
    error_message = "Give at least one topic. A key takes 3 to 63 lower-case letters, digits and hyphens; put any other topic name in its `topic` field."
  }

  validation {
    condition     = alltrue([for t in var.topics : t.topic == null || can(regex("^(projects/[a-z][a-z0-9.:-]+/topics/)?[A-Za-z][A-Za-z0-9._~+%-]{2,254}$", t.topic))])
    error_message = "`topic` is a topic's id, or projects/PROJECT/topics/ID."
  }

  validation {
    condition     = alltrue([for key, t in var.topics : !t.create_topic || !strcontains(coalesce(t.topic, key), "/")])
    error_message = "`create_topic` makes the topic in this project: give `topic` as a bare id."
  }

  validation {
    condition = alltrue([
      for t in var.topics : length(t.sinks) > 0 && length(setsubtract(concat(t.sinks, t.quarantine == "quarantine" ? [] : compact([t.quarantine])), keys(var.sinks))) == 0
    ])
    error_message = "Each topic needs at least one sink, and `sinks` and `quarantine` name keys of the module's `sinks`."
  }

  validation {
    condition     = alltrue([for t in var.topics : contains(range(10, 601), t.ack_deadline_seconds)])
    error_message = "`ack_deadline_seconds` is a whole number from 10 to 600."
  }

  validation {
    condition     = alltrue([for t in var.topics : contains(range(1, 32), t.retention_days)])
    error_message = "`retention_days` is a whole number from 1 to 31."
  }

  validation {
    condition     = alltrue([for t in var.topics : contains(range(5, 101), t.max_delivery_attempts)])
    error_message = "`max_delivery_attempts` is a whole number from 5 to 100."
  }

  validation {
    condition = alltrue([
      for t in var.topics : t.push_account == null ? true : !t.own_push_account && can(regex("^[a-z0-9-]+@[a-z0-9.-]+\\.gserviceaccount\\.com$", t.push_account))
    ])
    error_message = "`push_account` is the e-mail address of an existing service account, and excludes `own_push_account`."
  }
}

variable "sinks" {
  description = "pushweir's [sinks.NAME] tables, as objects with the same keys. Keys set to null are left out."
  type        = any

  validation {
    condition     = can([for name in keys(var.sinks) : var.sinks[name].type])
    error_message = "`sinks` maps each name to an object with a `type`."
  }
}

variable "route_settings" {
  description = "More keys for a topic's route, by the topic's key: { orders = { codec = \"json\" } }."
  type        = any
  default     = {}

  validation {
    condition     = length(setsubtract(keys(var.route_settings), keys(var.topics))) == 0
    error_message = "Each key of `route_settings` is a key of `topics`."
  }

  validation {
    condition = length(setintersection(
      flatten([for route in var.route_settings : keys(route)]),
      ["name", "path", "subscriptions", "service_accounts", "audience", "topic", "format", "ack_deadline", "sinks", "quarantine"],
    )) == 0
    error_message = "`route_settings` cannot replace a key that the module derives from `topics`: the route would no longer match its subscription."
  }
}

variable "settings" {
  description = "More top-level tables of pushweir's configuration: { server = { max_body = \"1 MiB\" } }."
  type        = any
  default     = {}

  validation {
    condition = (
      length(setintersection(keys(var.settings), ["routes", "sinks"])) == 0 &&
      length(setintersection(keys(try(var.settings.server, {})), ["listen", "max_requests", "shutdown_delay", "tls"])) == 0 &&
      length(setintersection(keys(try(var.settings.auth, {})), ["audience", "service_accounts"])) == 0
    )
    error_message = "`settings` cannot hold routes, sinks, auth.audience, auth.service_accounts, or server's listen, max_requests, shutdown_delay and tls: the module or Cloud Run decides them."
  }

  validation {
    condition     = try(var.settings.auth.mode, "oidc") != "none"
    error_message = "The module's subscriptions always send a token: leave auth.mode out, or set it to cloud-run-iam."
  }
}

variable "schema_projects" {
  description = "The projects in which the runtime account gets roles/pubsub.viewer, to fetch schema revisions. Default: this project and the topic's, for each route with the codec avro or protobuf."
  type        = set(string)
  default     = null
}

variable "secret_env" {
  description = "Environment variables from existing secrets of this project, for { env = NAME }. Read when an instance starts, so the version is pinned."
  type        = map(object({ secret = string, version = string }))
  default     = {}
}

variable "secret_files" {
  description = "Existing secrets of this project, each mounted at /secrets/KEY/value, for { file = PATH } and ca_file."
  type        = map(object({ secret = string, version = optional(string, "latest") }))
  default     = {}

  validation {
    condition     = alltrue([for key in keys(var.secret_files) : can(regex("^[a-z]([a-z0-9-]{0,48}[a-z0-9])?$", key))])
    error_message = "A key takes up to 50 lower-case letters, digits and hyphens."
  }
}

# The service

variable "audience" {
  description = "The audience of every push token. It is a name and is never fetched. Default: https://NAME.PROJECT.invalid."
  type        = string
  default     = null
}

variable "load_balancer_url" {
  description = "https://HOST of a load balancer in front of the service. Default: Pub/Sub pushes to the run.app URL."
  type        = string
  default     = null

  validation {
    condition     = var.load_balancer_url == null || can(regex("^https://[a-z0-9.-]+$", var.load_balancer_url))
    error_message = "Give https://HOST, with no path and no final slash."
  }
}

variable "billing" {
  description = "\"request\" pays for busy time and for each request; \"instance\" pays for an instance's whole life and nothing per request."
  type        = string
  default     = "request"

  validation {
    condition     = contains(["request", "instance"], var.billing)
    error_message = "`billing` is \"request\" or \"instance\"."
  }
}

variable "concurrency" {
  description = "Requests that one instance holds at once; also pushweir's server.max_requests."
  type        = number
  default     = 1000

  validation {
    condition     = contains(range(1, 1001), var.concurrency)
    error_message = "`concurrency` is a whole number from 1 to 1,000."
  }
}

variable "min_instances" {
  description = "Instances kept warm."
  type        = number
  default     = 0
}

variable "max_instances" {
  description = "The cap on instances, and so on cost and on the load that reaches the sinks."
  type        = number
  default     = 10

  validation {
    condition     = var.max_instances >= max(1, var.min_instances)
    error_message = "`max_instances` is at least 1 and at least `min_instances`."
  }
}

variable "cpu" {
  description = "vCPUs for each instance."
  type        = number
  default     = 1

  validation {
    condition     = var.memory_mib >= lookup({ 1 = 512, 2 = 512, 4 = 2048, 6 = 4096, 8 = 4096 }, var.cpu, var.memory_mib + 1)
    error_message = "`cpu` is 1 or 2 with a `memory_mib` of at least 512, 4 with 2048, or 6 or 8 with 4096."
  }
}

variable "memory_mib" {
  description = "Memory for each instance. A quarter of it becomes server.max_outstanding_bytes."
  type        = number
  default     = 512
}

variable "vpc" {
  description = "Direct VPC egress, for sinks on private addresses. all_traffic sends public traffic through the VPC too."
  type = object({
    network     = string
    subnetwork  = string
    tags        = optional(list(string), [])
    all_traffic = optional(bool, false)
  })
  default = null
}

variable "collector_image" {
  description = "An OpenTelemetry Collector image with Google's exporters, to run as a sidecar. Default: no sidecar."
  type        = string
  default     = null

  validation {
    condition     = var.collector_image == null || var.billing == "instance"
    error_message = "The collector exports between requests, when only billing = \"instance\" gives it CPU."
  }
}

variable "deletion_protection" {
  description = "Whether Terraform refuses to delete or replace the service, even if every topic has allow_deletion. Messages are protected without it."
  type        = bool
  default     = false
}

variable "force_destroy" {
  description = "Whether Terraform may delete everything that holds messages: subscriptions, dead letters, the topics of create_topic, and the quarantine. It takes effect once it is applied."
  type        = bool
  default     = false
  nullable    = false

  validation {
    condition     = !(var.force_destroy && var.deletion_protection == true)
    error_message = "`force_destroy = true` needs `deletion_protection = false`."
  }
}

variable "labels" {
  description = "Labels for everything that takes them."
  type        = map(string)
  default     = {}
}

# Alerts

variable "alerts" {
  description = "Whether to make the alert policies, where they notify, and the two thresholds that depend on your traffic."
  type = object({
    enabled                = optional(bool, true)
    notification_channels  = optional(list(string), [])
    oldest_unacked_seconds = optional(number, 600)
    backlog_messages       = optional(number, 100000)
  })
  default = {}
}
