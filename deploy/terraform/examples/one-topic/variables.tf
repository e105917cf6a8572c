variable "project_id" {
  description = "An existing project with billing."
  type        = string
}

variable "region" {
  description = "Where the service runs."
  type        = string
}

variable "image" {
  description = "The pushweir image."
  type        = string
}

variable "sink_url" {
  description = "Where records are POSTed. Default: they go to Cloud Logging through standard output."
  type        = string
  default     = null
}

variable "sink_secret" {
  description = "An existing secret that holds the Authorization header for sink_url."
  type        = object({ secret = string, version = string })
  default     = null
}

variable "force_destroy" {
  description = "Apply with true before `destroy`, which then deletes the topics and all messages."
  type        = bool
  default     = false
}
